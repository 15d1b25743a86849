# One linear layer.
_target_: torch.nn.Linear
in_features: 5  # the size of an input
out_features: 5  # the size of an output
