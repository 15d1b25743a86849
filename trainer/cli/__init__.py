"""From the command line to a checked config. Imports no torch, so that mistakes are reported at once."""
