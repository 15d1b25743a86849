_target_: trainer.data.mnist.Mnist
root: data/mnist  # the folder that holds the files, or that they are downloaded to
url: https://ossci-datasets.s3.amazonaws.com/mnist/
val_fraction: 0.1  # the share of the training images that is held out to validate on; 0: no validation
validate_on_test: false  # train on all training images and validate on the test images; there is then no test score
workers: 0
