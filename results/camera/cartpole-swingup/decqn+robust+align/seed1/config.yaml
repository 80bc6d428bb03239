preset: quick2
algo: decqn
extensions: robust+align
encoder: conv
task: cartpole-swingup
aug: none
algo_aug: overlay
plugin: null
own_code: null
seed_everything: 1
frames: 768000
run: null
wandb: null
threads: 1
model:
  net:
    layers: 3
    strided_layers: 2
    filters: 16
    frame_layers: 0
    frame_filters: 16
    masker: 0
    segmenter: 16
    aligner: 16
    conv_init: orthogonal
    standardise_pixels: true
    center_pixels: false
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
    action_bins: 3
  weak: shift
  shift: 2
  crop_margin: 4
  recipe: svea
  max_gradient_norm: null
  discount: 0.96
  reward_scale: 0.125
  learning_rate: 0.001
  target_period: 1
  target_head_rate: 0.1
  temperature: 0.1
  gap_weight: 0.5
extension:
  robust:
    picture_share: 0.6
    recolour: 0.6
    stretch: 6.0
    mask_source: key
    aux_rate: 0.003
    aux_period: 2
    aux_share: 0.2
    shows_mistakes: true
  align:
    max_roll: 180.0
    max_shift: 0.275
    aux_rate: 0.002
    aux_period: 4
    aux_batch: 32
data:
  batch_size: 64
  n_step: 2
  warmup_steps: 500
  updates_per_step: 0.25
  replay_steps: 20000
  num_envs: 4
evaluation:
  modes: train,builtin_distracting_0.1
  every: null
  episodes: 2
  final_episodes: 30
  parallel: 1
  background: null
  video: false
checkpoint:
  every: 120.0
  keep_replay: true
speed:
  compile: false
  graph: false
  tf32: false
env:
  action_repeat: 8
  camera: 0
  size: 48
  frame_stack: 3
  shadow_size: 256
  coarse_shapes: true
  observation_key: null
  from_render: null
  max_episode_frames: null
  kwargs: null
  mode: train
  mode_label: null
augment:
  overlay:
    pictures: generated
    weight: 0.5
    pool_size: 512
    side: 72
    refresh_every: 100
    drift: 0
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
  benchmark: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
