# lightning.pytorch==2.6.6
preset: quick
algo: simgrl
task: ball_in_cup-catch
aug: none
algo_aug: overlay
plugin: null
own_code: null
seed_everything: 2
frames: 160000
run: null
wandb: null
threads: 1
model:
  net:
    layers: 3
    strided_layers: 2
    filters: 16
    frame_layers: 1
    frame_filters: 8
    masker: 0
    segmenter: 0
    conv_init: orthogonal
    standardise_pixels: true
    motion_filters: 8
    final_relu: false
    projection: 50
    projection_tanh: true
    hidden: 256
    hidden_norm: true
    feature_shift: 0.0
    blur_pool: false
    feature_dropout: 0.0
    feature_blur: 0.0
  weak: shift
  shift: 2
  crop_margin: 4
  recipe: svea
  discount: 0.97
  reward_scale: 0.25
  learning_rate: 0.001
  temperature_rate: 0.001
  initial_temperature: 0.02
  actor_period: 2
  target_period: 2
  target_head_rate: 0.05
  target_encoder_rate: 0.1
data:
  batch_size: 64
  n_step: 3
  warmup_steps: 500
  updates_per_step: 0.5
  replay_steps: null
evaluation:
  modes:
  - color_easy
  - color_hard
  - video_hard
  every: null
  episodes: 2
  final_episodes: 30
  parallel: 2
  background: null
  video: false
checkpoint:
  every: 120.0
  keep_replay: false
speed:
  compile: false
  graph: false
env:
  action_repeat: 4
  camera: 0
  size: 48
  frame_stack: 3
  shadow_size: 256
  coarse_shapes: true
augment:
  overlay:
    pictures: generated
    weight: 0.5
    pool_size: 512
    side: 72
    refresh_every: 100
    drift: 3
    p: 1.0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  deterministic: null
  benchmark: null
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
