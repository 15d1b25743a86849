_target_: trainer.models.zoo.torchvision_model
name: resnet18
pretrained: false
