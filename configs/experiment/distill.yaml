# Teaches a language model the probabilities of a larger one.
defaults:
  - override /model: transformers
  - override /data: chats
  - override /task: distill
  - override /optimizer: adamw
  - override /schedule: cosine

optimizer:
  lr: default(2.0e-5)
  weight_decay: 0.0
schedule:
  warmup_fraction: 0.03
train:
  batch_size: auto
  eval_batch_size: 8
  activation_checkpointing: auto
  epochs: 1
  clip_norm: 1.0
  precision: auto
predict:
  tokens: 512
  temperature: 0.0
