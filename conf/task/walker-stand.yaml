presets:
  quick: {frames: 160000}
  quick2: {frames: 448000, env: {action_repeat: 8}}
