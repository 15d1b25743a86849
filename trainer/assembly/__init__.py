"""From a config to the data, the model and the task, in the same way for training and for inference."""
