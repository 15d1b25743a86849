# Synthetic vectors whose targets are a linear function of them, plus noise.
_target_: trainer.data.linear.LinearData
features: 5  # the size of an input, and of a target
train_size: 1024  # the number of training samples
val_size: 256  # the number of validation samples
workers: 0
