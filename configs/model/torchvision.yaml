# Any classifier from torchvision. Pass an argument to its constructor as +model.KEY=VALUE.
_target_: trainer.models.zoo.torchvision_model
name: resnet18  # the model's name in torchvision
pretrained: false
