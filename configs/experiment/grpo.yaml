# Trains a chat model on rewards for its own answers to prompts.
defaults:
  - override /model: transformers
  - override /data: chats
  - override /task: grpo
  - override /optimizer: adamw
  - override /schedule: constant

optimizer:
  lr: default(1.0e-6)
  weight_decay: 0.0
schedule:
  warmup_fraction: 0.03
train:
  batch_size: 16
  eval_batch_size: 16
  activation_checkpointing: auto
  epochs: 1
  clip_norm: 1.0
  precision: auto
predict:
  tokens: 512
  temperature: 0.0
