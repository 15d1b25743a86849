# ResNet-50 on ImageNet: the 90-epoch recipe, whose published top-1 accuracy is 76.1%.
defaults:
  - override /model: torchvision
  - override /data: image_folder
  - override /schedule: step

model:
  name: resnet50
optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1.0e-4
  decay_norms_and_biases: true
schedule:
  gamma: 0.1
  every_epochs: 30
train:
  batch_size: 256
  epochs: 90
  precision: auto
