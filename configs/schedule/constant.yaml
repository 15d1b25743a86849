# The rate stays as it is.
name: constant
warmup_steps: 0
warmup_fraction: 0.0
