# Any other optimizer. Pass an argument to it as in +optimizer.alpha=0.9.
name: custom
_target_: ???
lr: default(0.001)
weight_decay: 0.0
head_lr: null
layer_decay: null
decay_norms_and_biases: false
decay_epochs: null
groups: []
freeze: []
unfreeze: []
