# DecQN on the SRM paper's five tasks and on cheetah-run.
preset: quick2
evaluation:
  modes: train
  final_episodes: 30
  every: null
  video: false
checkpoint.keep_replay: false
methods:
  - {task: [walker-walk, finger-spin, cheetah-run, cartpole-swingup, walker-stand, ball_in_cup-catch], seed: 1}
  - {task: walker-stand, aug: srm, seed: 1-5}
