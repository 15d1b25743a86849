# MNIST, downloaded on first use.
_target_: trainer.data.mnist.Mnist
root: data/mnist  # the folder that holds the files, or that they are downloaded to
url: https://ossci-datasets.s3.amazonaws.com/mnist/
val_fraction: 0.1
validate_on_test: false
workers: 0
