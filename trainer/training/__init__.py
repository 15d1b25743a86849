"""One run, from its folder to its last step. Start reading at trainer.py."""
