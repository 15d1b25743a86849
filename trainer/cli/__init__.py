"""One thin function for each `command=`, and what the command line prints."""
