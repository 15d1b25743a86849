_target_: trainer.data.cifar10.Cifar10
root: data/cifar10  # the folder that holds the files, or that they are downloaded to
url: https://www.cs.toronto.edu/~kriz/  # where missing files are downloaded from
augment: true  # crop and mirror the training images at random
val_fraction: 0.1  # the share of the training images that is held out to validate on; 0: no validation
validate_on_test: false  # train on all training images and validate on the test images; there is then no test score
workers: 0
