_target_: trainer.models.zoo.torchvision_model
name: resnet18  # the model's name in torchvision
pretrained: false
