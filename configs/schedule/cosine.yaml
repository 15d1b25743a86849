# The rate falls along a cosine, to final_factor.
name: cosine
final_factor: 0.0
warmup_steps: 0
warmup_fraction: 0.0
