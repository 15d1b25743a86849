# 5,000 digits that ship with the package: needs no network.
defaults:
  - override /optimizer: adamw
  - override /schedule: onecycle

optimizer:
  lr: default(0.01)
train:
  epochs: 12
