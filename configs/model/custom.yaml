# Your own nn.Module. Pass an argument to it as +model.KEY=VALUE.
_target_: ???
