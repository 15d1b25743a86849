"""One thin module per `command=`: a config in, a call to `api`, output out."""
