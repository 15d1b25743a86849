"""Built-in tasks, reached through `task._target_`."""
