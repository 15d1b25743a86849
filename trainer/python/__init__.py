"""`trainer.fit` and its kin: the command line's session, in a process that belongs to the caller."""
