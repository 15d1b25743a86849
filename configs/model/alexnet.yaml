# AlexNet with BatchNorm.
_target_: trainer.models.classic.AlexNet
dropout: 0.5
