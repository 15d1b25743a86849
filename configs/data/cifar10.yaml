_target_: trainer.data.cifar10.Cifar10
root: data/cifar10  # the folder that holds the files, or that they are downloaded to
url: https://www.cs.toronto.edu/~kriz/  # where missing files are downloaded from
augment: true  # crop and mirror the training images at random
workers: 0
