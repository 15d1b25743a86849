"""Built-in data sources, reached through `data._target_`."""
