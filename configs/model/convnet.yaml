_target_: trainer.models.convnet.ConvNet
dropout: 0.5
