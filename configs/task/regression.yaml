_target_: trainer.tasks.regression.Regression
loss: mse
input_key: null
target_key: null
