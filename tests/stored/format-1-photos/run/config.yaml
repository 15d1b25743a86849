# The config of a ddp-trainer run. Its _target_ keys name code that is imported and called.
command: train
seed: 0
devices: auto
weights: null
input: null
output: null
run:
  dir: run
train:
  batch_size: 12
  micro_batch_size: 4
  eval_batch_size: null
  epochs: 3
  max_steps: 3
  max_minutes: null
  steps_per_epoch: null
  drop_last: false
  precision: fp32
  compile: false
  compile_mode: default
  channels_last: true
  invariant: false
  deterministic: false
  tf32: true
  loss_multiplier: 1.0
  clip_norm: null
  ema_decay: null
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
loader:
  start_method: fork
  prefetch: 2
  max_unreadable: 100
distributed:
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
evaluate:
  split: auto
predict:
  top_k: 5
  tokens: 50
  temperature: 1.0
model:
  _target_: trainer.models.convnet.ConvNet
  dropout: 0.5
data:
  _target_: trainer.data.image_folder.ImageFolder
  root: photos
  workers: 1
  size: 16
  resize: null
  interpolation: null
  mean: null
  std: null
  crop_scale:
  - 0.08
  - 1.0
  flip: true
  trivial_augment: false
  erase: 0.5
  balanced: false
  val_fraction: 0.2
  split_seed: 0
  cache: false
  cache_dir: null
task:
  _target_: trainer.tasks.classification.Classification
  label_smoothing: 0.0
  class_weights: null
  mixup: 0.0
  cutmix: 0.0
  aux_weight: 0.3
  input_key: null
  target_key: null
optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.0
  nesterov: false
  weight_decay: 0.0
  head_lr: null
  decay_norms_and_biases: false
  decay_epochs: null
  groups: []
  freeze: []
schedule:
  name: onecycle
  final_factor: 0.0
  warmup_steps: 0
  warmup_fraction: 0.3
choices:
  experiment: mnist_sample
  model: convnet
  data: image_folder
  task: classification
  optimizer: sgd
  schedule: onecycle
