_target_: trainer.data.mnist.FashionMnist
root: data/fashion_mnist
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
workers: 0
