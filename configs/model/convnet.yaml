# A small convolutional network for MNIST.
_target_: trainer.models.convnet.ConvNet
dropout: 0.5
