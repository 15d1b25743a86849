# The config of a ddp-trainer run. Its _target_ keys name code that is imported and called.
command: train
seed: 0
devices: cpu
weights: null
input: null
output: null
run:
  dir: /tmp/project/18f170c-adapters/run
  rules: 2
train:
  batch_size: 4
  micro_batch_size: 8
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
  strategy: auto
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
  tokens: 2
  temperature: 0.0
preview:
  samples: 3
export:
  adapters: merged
estimate:
  ranks: null
  gpu_gb: null
metrics: {}
hooks: {}
model:
  _target_: trainer.models.hub.building.transformers_model
  name: /tmp/project/18f170c-adapters/base
  revision: null
  pretrained: true
  auto_class: null
  config: {}
  dtype: float32
  gradient_checkpointing: false
  trust_remote_code: false
  use_kernels: false
  attention: null
  quantize: null
  lora_rank: 2
  lora_alpha: null
  lora_dropout: 0.0
  lora_modules: null
data:
  _target_: trainer.data.chats.Chats
  train: /tmp/project/18f170c-adapters/train.jsonl
  val: /tmp/project/18f170c-adapters/val.jsonl
  test: null
  input: null
  target: null
  train_on: assistant
  chat_template: null
  packing: true
  max_length: null
  mix: null
  val_fraction: 0.05
  split_seed: 0
  separator: null
  quote: '"'
  workers: 0
  cache_dir: null
task:
  _target_: trainer.tasks.causal_lm.CausalLM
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
  unfreeze: []
schedule:
  name: cosine
  final_factor: 0.0
  warmup_steps: 0
  warmup_fraction: 0.03
choices:
  experiment: sft
  model: transformers
  data: chats
  task: causal_lm
  optimizer: sgd
  schedule: cosine
