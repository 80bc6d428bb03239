# DecQN with robust's segmenter and align's aligner, on three tasks of DMC-GB2.
preset: quick2
extensions: robust+align
seed: 1
# Not quick2's defaults: uniform replay, and more exploration.
data.priority_exponent: 0
model.temperature: 0.1
evaluation:
  modes: train,builtin_distracting_0.1
  final_episodes: 30
  every: null
  video: false
methods:
  - {task: [finger-spin, cartpole-swingup]}
  - {task: walker-walk, frames: 512000}
