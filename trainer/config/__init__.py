"""The schema, and the way from overrides to a checked config. No torch is imported, so mistakes show at once."""
