# Fine-tunes a speech model such as Whisper on clips with their transcripts.
defaults:
  - override /model: transformers
  - override /data: speech
  - override /task: speech
  - override /optimizer: adamw
  - override /schedule: linear
optimizer:
  lr: default(1.0e-5)
schedule:
  warmup_fraction: 0.05
train:
  batch_size: 16
  eval_batch_size: 8
  epochs: 3
  activation_checkpointing: auto
  clip_norm: 1.0
  precision: auto
predict:
  tokens: 448
  temperature: 0.0
