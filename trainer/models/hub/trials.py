"""What is needed to try out any transformers model, wherever it was built."""

TEXTS = ["Is this the same model, in 2 places?", "Naïve CHECKS fail"]
