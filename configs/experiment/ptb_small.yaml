# The small LSTM (2 x 200) of Zaremba, Sutskever and Vinyals (2014), on the Penn Treebank.
defaults:
  - override /model: lstm
  - override /data: text
  - override /task: language_model
  - override /schedule: step

model:
  layers: 2
  init_range: 0.1
data:
  steps: 20
optimizer:
  lr: 1.0
schedule:
  gamma: 0.5
  first_drop_after: 4
  every_epochs: 1
train:
  batch_size: 20
  epochs: 13
  loss_multiplier: 20  # the loss is summed over time
  clip_norm: 5
  precision: auto
