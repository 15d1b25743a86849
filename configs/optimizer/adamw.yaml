# torch's fused AdamW.
name: adamw
lr: default(0.001)
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
head_lr: null
layer_decay: null
decay_norms_and_biases: false
decay_epochs: null
groups: []
freeze: []
unfreeze: []
