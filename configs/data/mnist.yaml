_target_: trainer.data.mnist.Mnist
root: data/mnist  # the folder that holds the files, or that they are downloaded to
url: https://ossci-datasets.s3.amazonaws.com/mnist/
workers: 0
