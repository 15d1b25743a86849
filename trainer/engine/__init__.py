"""The Trainer, its step, evaluation and prediction. Start reading at trainer.py."""
