"""Turning text into tokens, by words or through a model's tokenizer."""
