# Fine-tunes a model of text embeddings on queries and their matches.
defaults:
  - override /model: transformers
  - override /data: text_tuples
  - override /task: embeddings
  - override /optimizer: adamw
  - override /schedule: linear

optimizer:
  lr: default(2.0e-5)
schedule:
  warmup_fraction: 0.1
train:
  batch_size: 64  # each query is told apart from the matches of all others in its batch
  micro_batch_size: 64
  epochs: 1
  activation_checkpointing: auto
  clip_norm: 1.0
  precision: auto
  monitor: mrr
