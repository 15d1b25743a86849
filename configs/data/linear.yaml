_target_: trainer.data.linear.LinearData
features: 5
train_size: 1024
val_size: 256
workers: 0
