_target_: trainer.data.custom.Datasets
train:  # the training data; its _target_ names your dataset
  _target_: ???
val:  # the validation data; null: none, or val_fraction of train
  _target_: null
test:  # the test data; null: none
  _target_: null
collate:  # a function that makes a batch of samples; null: torch's
  _target_: null
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
val_fraction: 0.0  # the share of train that is held out if there is no val
split_seed: 0
allow_overlap: false  # accept splits that share samples
root: null  # a folder that your datasets' arguments may refer to as ${data.root}
workers: 0
