# Trains a reward model on pairs of a preferred and a rejected answer.
defaults:
  - override /model: transformers
  - override /data: chats
  - override /task: reward
  - override /optimizer: adamw
  - override /schedule: cosine

optimizer:
  lr: default(1.0e-5)
  weight_decay: 0.0
schedule:
  warmup_fraction: 0.03
train:
  batch_size: auto
  eval_batch_size: 4
  activation_checkpointing: auto
  epochs: 1
  clip_norm: 1.0
  precision: auto
