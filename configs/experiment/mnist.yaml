# The small convolutional network on MNIST, with SGD for 10 epochs.
defaults:
  - override /data: mnist

optimizer:
  lr: 0.01
  momentum: 0.5
train:
  batch_size: 64
  epochs: 10
