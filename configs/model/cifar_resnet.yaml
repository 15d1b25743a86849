# A ResNet for small images.
_target_: trainer.models.classic.CifarResNet
depth: 20  # the number of layers, which must be 6n + 2
