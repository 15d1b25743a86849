# Fine-tunes an encoder-decoder model to translate or summarise.
defaults:
  - override /model: transformers
  - override /data: text_pairs
  - override /task: seq2seq
  - override /optimizer: adamw
  - override /schedule: linear

optimizer:
  lr: default(1.0e-4)
schedule:
  warmup_fraction: 0.05
train:
  batch_size: 16
  epochs: 3
  activation_checkpointing: auto
  clip_norm: 1.0
  precision: fp32  # T5 overflows in fp16, which auto would choose on older GPUs
predict:
  tokens: 512
  temperature: 0.0
