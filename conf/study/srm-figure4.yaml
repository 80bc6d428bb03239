# The SRM paper's figure 4: SRM against spatial augmentations, each on half of the samples, and against dropout.
task: [walker-walk, walker-stand, cartpole-swingup, ball_in_cup-catch, finger-spin]
seed: 0-4
algo: drq
aug: [none, srm, conv@0.5, rotate@0.5, cutout@0.5, flip@0.5, dropout]
presets:
  paper:
    evaluation.modes: [color_easy, color_hard, video_easy]
