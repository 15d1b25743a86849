_target_: trainer.data.custom.Datasets
train:
  _target_: ???
val:
  _target_: null
test:
  _target_: null
collate:
  _target_: null
val_fraction: 0.0
split_seed: 0
allow_overlap: false
root: null
workers: 0
