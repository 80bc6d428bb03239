# The SRM paper's figure 7: a ring of fixed width, against a random one.
task: [walker-walk, walker-stand, cartpole-swingup, ball_in_cup-catch, finger-spin]
seed: 0-4
algo: drq
methods:
  - aug: [none, srm]
  - {aug: srm, augment.srm.width: [0.05, 0.1, 0.2, 0.3, 0.4]}
