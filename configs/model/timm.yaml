# Any classifier from timm. Pass an argument to its constructor as +model.KEY=VALUE.
_target_: trainer.models.zoo.timm_model
name: resnet18.a1_in1k  # the model's name in timm
pretrained: false
