_target_: torch.nn.Linear
in_features: 5
out_features: 5
