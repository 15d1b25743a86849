_target_: trainer.data.cifar10.Cifar10
root: data/cifar10
url: https://www.cs.toronto.edu/~kriz/
augment: true
workers: 0
