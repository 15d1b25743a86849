# Your own datasets or streams. Pass an argument to one as +data.train.KEY=VALUE.
_target_: trainer.data.custom.Datasets
train:  # the training data; its _target_ names your dataset
  _target_: ???
val:  # the validation data; null: none, or val_fraction of train
  _target_: null
test:  # the test data; null: none
  _target_: null
collate:  # a function that makes a batch of samples; null: torch's
  _target_: null
mix: null
val_fraction: 0.0
split_seed: 0
allow_overlap: false  # accept splits that share samples
root: null  # a folder that your datasets' arguments may refer to as ${data.root}
workers: 0
