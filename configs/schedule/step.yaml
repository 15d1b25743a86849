# The rate drops by gamma after first_drop_after epochs, and then at every every_epochs.
name: step
gamma: 0.1
every_epochs: 30
first_drop_after: null
warmup_steps: 0
warmup_fraction: 0.0
