# The config of a ddp-trainer run. Its _target_ keys name code that is imported and called.
command: train
seed: 0
devices: auto
weights: null
input: null
output: null
run:
  dir: run
  rules: 2
train:
  batch_size: 16
  micro_batch_size: null
  even_shares: true
  eval_batch_size: null
  epochs: 2
  steps: null
  validate_every_steps: null
  max_steps: 5
  max_minutes: null
  steps_per_epoch: null
  drop_last: false
  precision: fp32
  activation_checkpointing: false
  compile: false
  compile_mode: default
  graph: auto
  fast_paths: true
  channels_last: true
  invariant: false
  deterministic: false
  tf32: true
  loss_multiplier: 1.0
  clip_norm: null
  ema_decay: 0.5
  monitor: auto
  monitor_mode: auto
  patience: null
  max_skipped_steps: 10
checkpoint:
  every_steps: null
  every_seconds: 600.0
  keep: 1
watch:
  warn_after: 30.0
  timeout: 300.0
  busy_timeout: 3600.0
  gpu_marks: true
loader:
  start_method: fork
  prefetch: 2
  max_unreadable: 100
  resident_share: 0.1
  stream_split: auto
distributed:
  strategy: fsdp
  blocks: []
  shard_ranks: null
  share_gpus: false
  pin_cores: true
  probe_timeout: 60.0
  probe_fallback: true
  find_unused_parameters: false
  sync_batchnorm: false
  bucket_mb: 25.0
  compress: none
  zero: false
log:
  every_steps: 50
  histograms: false
  profile_steps: []
  to: []
evaluate:
  split: auto
predict:
  top_k: 5
  tokens: 50
  temperature: 1.0
export:
  adapters: merged
estimate:
  ranks: null
  gpu_gb: null
metrics: {}
hooks: {}
model:
  _target_: sharded_jobs.Deep
data:
  _target_: trainer.data.custom.Datasets
  train:
    _target_: planted.Points
  val:
    _target_: planted.Points
    size: 101
    seed: 1
  test:
    _target_: null
  collate:
    _target_: null
  val_fraction: 0.0
  split_seed: 0
  allow_overlap: false
  root: null
  workers: 0
task:
  _target_: trainer.tasks.classification.Classification
  label_smoothing: 0.0
  class_weights: null
  mixup: 0.0
  cutmix: 0.0
  aux_weight: 0.3
  macro_f1: true
  input_key: null
  target_key: null
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  head_lr: null
  layer_decay: null
  decay_norms_and_biases: false
  decay_epochs: null
  groups: []
  freeze: []
schedule:
  name: constant
  warmup_steps: 0
  warmup_fraction: 0.0
choices:
  experiment: mnist_sample
  model: custom
  data: custom
  task: classification
  optimizer: adamw
  schedule: constant
