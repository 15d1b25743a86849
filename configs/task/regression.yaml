# One or several numbers for each sample.
_target_: trainer.tasks.regression.Regression
loss: mse  # mse, mae or huber
input_key: null
target_key: null
ignore_extras: false
