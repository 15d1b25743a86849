# CIFAR-10, downloaded on first use.
_target_: trainer.data.cifar10.Cifar10
root: data/cifar10  # the folder that holds the files, or that they are downloaded to
url: https://www.cs.toronto.edu/~kriz/
augment: true  # crop and mirror the training images at random
val_fraction: 0.1
validate_on_test: false
workers: 0
