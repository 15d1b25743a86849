_target_: trainer.models.convnet.ConvNet
dropout: 0.5  # the probability with which dropout zeroes a value
