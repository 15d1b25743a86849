# A linear layer on synthetic data: the smallest job that exercises the all-reduce.
defaults:
  - override /model: linear
  - override /data: linear
  - override /task: regression

optimizer:
  lr: 0.3
train:
  epochs: 5
