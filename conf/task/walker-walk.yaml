presets:
  quick: {frames: 160000}
  quick2: {frames: 640000}
