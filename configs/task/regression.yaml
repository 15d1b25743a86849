_target_: trainer.tasks.regression.Regression
loss: mse  # mse, mae or huber
input_key: null
target_key: null
ignore_extras: false  # go without the samples' weights and a model's own loss, which are otherwise refused
