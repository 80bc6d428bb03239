presets:
  quick: {frames: 160000}
  quick2: {frames: 512000, env: {action_repeat: 8}}
