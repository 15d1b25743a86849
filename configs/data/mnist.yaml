_target_: trainer.data.mnist.Mnist
root: data/mnist
url: https://ossci-datasets.s3.amazonaws.com/mnist/
workers: 0
