_target_: trainer.data.shards.Shards
train: null
val: null
test: null
input: null  # null: the first sample's image, npy or txt
target: null  # null: cls
target_kind: null  # null: as the task needs
label_separator: ;
transform:
  _target_: null
interleave: 32
val_fraction: 0.0
split_seed: 0
workers: auto
cache_dir: null
max_length: null
size: null
resize: null
interpolation: null
mean: null
std: null
crop_scale: [0.08, 1.0]
flip: true
decode: auto
cache: false
