"""The ranks, and the strategies by which they add up their gradients."""
