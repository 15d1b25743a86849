_target_: trainer.models.classic.CifarResNet
depth: 20
