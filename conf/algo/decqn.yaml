# Decoupled Q-learning on three values per action dimension, with advantage learning and random shifts.
class_path: lit_srm.algorithms.decqn.DecQN
presets:
  quick:
    model:
      discount: 0.96
      target_head_rate: 0.1
