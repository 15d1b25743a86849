_target_: trainer.tasks.regression.Regression
loss: mse  # mse, mae or huber
input_key: null
target_key: null
