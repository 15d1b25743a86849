# Your own loss. Pass an argument to it as +task.KEY=VALUE.
_target_: ???
