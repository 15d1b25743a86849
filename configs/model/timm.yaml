_target_: trainer.models.zoo.timm_model
name: resnet18.a1_in1k
pretrained: false
