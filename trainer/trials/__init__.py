"""The commands that rebuild steps of a job and keep none of them: verify, inspect and find_lr."""
