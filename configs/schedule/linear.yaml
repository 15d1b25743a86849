# The rate falls along a straight line, to final_factor.
name: linear
final_factor: 0.0
warmup_steps: 0
warmup_fraction: 0.0
