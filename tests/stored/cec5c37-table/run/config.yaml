# The config of a ddp-trainer run. Its _target_ keys name code that is imported and called.
command: train
seed: 0
devices: cpu
weights: null
input: null
output: null
run:
  dir: /tmp/project/cec5c37-table/run
train:
  batch_size: 4
  micro_batch_size: null
  even_shares: true
  eval_batch_size: null
  epochs: 2
  steps: null
  validate_every_steps: null
  max_steps: 3
  max_minutes: null
  steps_per_epoch: null
  drop_last: false
  precision: fp32
  compile: false
  compile_mode: default
  graph: auto
  channels_last: true
  invariant: false
  deterministic: false
  tf32: true
  loss_multiplier: 1.0
  clip_norm: 1.0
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
  gpu_marks: true
loader:
  start_method: fork
  prefetch: 2
  max_unreadable: 100
  resident_share: 0.1
  stream_split: auto
distributed:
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
metrics: {}
hooks: {}
model:
  _target_: trainer.models.hub.building.transformers_model
  name: /tmp/project/cec5c37-table/base
  revision: null
  pretrained: true
  auto_class: null
  config: {}
  dtype: float32
  gradient_checkpointing: false
  trust_remote_code: false
  lora_rank: null
  lora_alpha: null
  lora_dropout: 0.0
  lora_modules: null
data:
  _target_: trainer.data.table.open_table
  train: /tmp/project/cec5c37-table/rows.csv
  val: null
  test: null
  input: text
  target: label
  target_kind: null
  label_separator: ;
  separator: null
  quote: '"'
  val_fraction: 0.25
  split_seed: 0
  workers: auto
  cache_dir: null
  max_length: null
  root: null
  size: null
  resize: null
  interpolation: null
  mean: null
  std: null
  crop_scale:
  - 0.08
  - 1.0
  flip: true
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
  name: sgd
  lr: 0.05
  momentum: 0.0
  nesterov: false
  weight_decay: 0.0
  head_lr: null
  layer_decay: null
  decay_norms_and_biases: false
  decay_epochs: null
  groups: []
  freeze: []
schedule:
  name: linear
  final_factor: 0.0
  warmup_steps: 0
  warmup_fraction: 0.1
choices:
  experiment: text_classifier
  model: transformers
  data: table
  task: classification
  optimizer: sgd
  schedule: linear
