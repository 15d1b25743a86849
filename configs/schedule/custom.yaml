# A scheduler of torch's. Pass an argument to it as in +schedule.gamma=0.99.
name: custom
_target_: ???
per: step
warmup_steps: 0
warmup_fraction: 0.0
