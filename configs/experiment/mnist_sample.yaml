# The default: the small convolutional network on 5,000 digits that ship with the package. Needs no network.
defaults:
  - override /optimizer: adamw
  - override /schedule: onecycle

optimizer:
  lr: default(0.01)
train:
  epochs: 12
