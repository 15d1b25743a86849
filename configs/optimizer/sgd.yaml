# torch's fused SGD.
name: sgd
lr: default(0.01)
momentum: 0.0
nesterov: false
weight_decay: 0.0
head_lr: null
layer_decay: null
decay_norms_and_biases: false
decay_epochs: null
groups: []
freeze: []
unfreeze: []
