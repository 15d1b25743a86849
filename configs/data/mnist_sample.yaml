_target_: trainer.data.mnist.MnistSample
workers: 0
