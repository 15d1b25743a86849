_target_: trainer.data.mnist.FashionMnist
root: data/fashion_mnist  # the folder that holds the files, or that they are downloaded to
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
workers: 0
