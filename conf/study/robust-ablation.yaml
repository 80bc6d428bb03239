# The robust recipe without each of its components, on the built-in modes.
preset: quick
task: walker-stand
algo: robust
seed: 100-102
frames: 64000
evaluation:
  modes: [builtin_color_hard, builtin_video_hard]
  final_episodes: 20
  every: null
  video: false
checkpoint.keep_replay: false
methods:
  - {}
  - model.picture_share: 0
  - model.recolour: 0
  - model.stretch: 1
  - model.shows_mistakes: false
  - algo: composite
