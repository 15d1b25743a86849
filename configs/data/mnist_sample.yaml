# The part of MNIST that ships with the package.
_target_: trainer.data.mnist.MnistSample
workers: 0
