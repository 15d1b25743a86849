# Fine-tunes a Hugging Face model to tag words.
defaults:
  - override /model: transformers
  - override /data: tagged_words
  - override /task: token_classification
  - override /optimizer: adamw
  - override /schedule: linear

optimizer:
  lr: default(5.0e-5)
schedule:
  warmup_fraction: 0.1
train:
  batch_size: 32
  epochs: 3
  activation_checkpointing: auto
  clip_norm: 1.0
  precision: auto
