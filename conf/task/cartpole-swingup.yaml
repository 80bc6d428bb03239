presets:
  quick: {frames: 320000}
  quick2: {frames: 768000}
