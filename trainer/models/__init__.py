"""Built-in models, reached through `model._target_`."""
