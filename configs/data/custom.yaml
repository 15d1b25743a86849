_target_: trainer.data.custom.Datasets
train:
  _target_: ???
val:
  _target_: null
test:
  _target_: null
collate:
  _target_: null
root: null
workers: 0
