"""Commands that take steps of the job and keep none of them: verify and find_lr."""
