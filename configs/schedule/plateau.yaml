# The rate drops by gamma whenever the monitored metric stops improving, down to final_factor.
name: plateau
gamma: 0.1
patience: 2
final_factor: 0.0
warmup_steps: 0
warmup_fraction: 0.0
