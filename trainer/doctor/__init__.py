"""The checks of `command=doctor`."""
