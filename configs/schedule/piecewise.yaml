# The rate is multiplied by each of factors, from its epoch in from_epochs on.
name: piecewise
from_epochs: []
factors: []
warmup_steps: 0
warmup_fraction: 0.0
