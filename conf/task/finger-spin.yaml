presets:
  quick: {frames: 80000}
  quick2: {frames: 256000}
