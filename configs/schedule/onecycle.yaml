# The rate rises from 1/25 along a cosine in the warm-up, and then falls as under cosine. Momentum is not cycled.
name: onecycle
final_factor: 0.0
warmup_steps: 0
warmup_fraction: 0.3
