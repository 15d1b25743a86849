"""The process that a job runs in: its start, its signals, and a Python caller's state."""
