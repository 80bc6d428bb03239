# The mechanism paper's figure 6: crops against other ways to smooth the last feature map.
task: [reacher-easy, cheetah-run, finger-spin]
seed: 0-4
evaluation.modes: train
algo: [mechanism-sac, mechanism-rad, mechanism-dropout, mechanism-blur, mechanism-regulariser]
