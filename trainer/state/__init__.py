"""All that changes in training, and so goes into a checkpoint."""
