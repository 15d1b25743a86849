"""The formats of `command=export`."""
