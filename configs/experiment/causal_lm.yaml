defaults:
  - override /model: transformers
  - override /data: table
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /schedule: cosine

data:
  val_fraction: 0.05
optimizer:
  lr: 5.0e-5  # adapters want about ten times as much
schedule:
  warmup_fraction: 0.03
train:
  batch_size: 16
  micro_batch_size: 2  # a window's logits take 100 MB with GPT-2's vocabulary
  epochs: 1
  clip_norm: 1.0
  precision: auto
