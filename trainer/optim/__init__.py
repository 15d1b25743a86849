"""The optimizer, its schedule, fp16's loss scale and the EMA."""
