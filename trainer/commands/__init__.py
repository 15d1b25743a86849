"""One module per `command=`, and the wiring that they share."""
