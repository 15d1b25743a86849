# ResNet-20 on CIFAR-10 for 164 epochs. As in He et al. (2016), the rate drops after about 32,000 and 48,000 of 64,000 steps.
defaults:
  - override /model: cifar_resnet
  - override /data: cifar10
  - override /schedule: piecewise

optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1.0e-4
  decay_norms_and_biases: true
schedule:
  from_epochs: [83, 124]
  factors: [0.1, 0.01]
train:
  batch_size: 128
  epochs: 164
  precision: auto
