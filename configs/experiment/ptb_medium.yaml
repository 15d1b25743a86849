# The medium LSTM (2 x 650, with dropout) of Zaremba, Sutskever and Vinyals (2014), on the Penn Treebank.
defaults:
  - ptb_small
  - _self_

model:
  embedding_size: 650
  hidden_size: 650
  dropout: 0.5
  init_range: 0.05
data:
  steps: 35
schedule:
  gamma: 0.8333333  # divided by 1.2
  first_drop_after: 6
train:
  epochs: 39
  loss_multiplier: 35
