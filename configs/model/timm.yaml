_target_: trainer.models.zoo.timm_model
name: resnet18.a1_in1k  # the model's name in timm
pretrained: false  # start from the published weights
