"""How much memory a job takes, worked out before it takes any."""
