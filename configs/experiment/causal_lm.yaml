# Fine-tunes a Hugging Face language model on texts, or on prompts and completions.
defaults:
  - override /model: transformers
  - override /data: table
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /schedule: cosine

data:
  val_fraction: 0.05
optimizer:
  lr: default(5.0e-5)
schedule:
  warmup_fraction: 0.03
train:
  batch_size: 16
  eval_batch_size: 2
  activation_checkpointing: auto
  epochs: 1
  clip_norm: 1.0
  precision: auto
