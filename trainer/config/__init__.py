"""The schema, and the code that turns overrides into a checked config. It imports no torch, so it fails fast."""
