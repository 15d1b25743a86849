# One LSTM layer of 200 units on the Penn Treebank, at batch 64.
defaults:
  - override /model: lstm
  - override /data: text
  - override /task: language_model

data:
  steps: 20
optimizer:
  lr: 0.75
train:
  batch_size: 64
  epochs: 5
  # The rate and the clipping norm are meant for a loss that is summed over the 20 steps.
  loss_multiplier: 20
  clip_norm: 5
  precision: auto
