# AlexNet with BatchNorm on ImageNet, for 55 epochs of 10,000 steps.
defaults:
  - override /model: alexnet
  - override /data: image_folder
  - override /schedule: piecewise

optimizer:
  lr: 0.01
  momentum: 0.9
  weight_decay: 5.0e-4
  decay_norms_and_biases: true
  decay_epochs: 29
schedule:
  from_epochs: [19, 30, 44, 53]
  factors: [0.5, 0.1, 0.05, 0.01]
train:
  batch_size: 128
  epochs: 55
  steps_per_epoch: 10000
  precision: auto
