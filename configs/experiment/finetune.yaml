# Fine-tunes a pretrained ResNet-18 on a folder of images, with 100 times the rate for the head.
defaults:
  - override /model: timm
  - override /data: image_folder
  - override /optimizer: adamw
  - override /schedule: onecycle

model:
  name: resnet18.a1_in1k
  pretrained: true
data:
  crop_scale: [0.35, 1.0]
optimizer:
  lr: 1.0e-4
  head_lr: 1.0e-2
train:
  batch_size: 32
  epochs: 8
  precision: auto
