# Fashion-MNIST, downloaded on first use.
_target_: trainer.data.mnist.FashionMnist
root: data/fashion_mnist  # the folder that holds the files, or that they are downloaded to
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
val_fraction: 0.1
validate_on_test: false
workers: 0
