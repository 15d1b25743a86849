# WebDataset tar files.
_target_: trainer.data.shards.Shards
train: null  # the training shards, as in train-{000..146}.tar
val: null  # the validation shards
test: null  # the test shards
input: null  # the extension of the input's file; null: the first sample's image, npy or txt
target: null  # the extension of the target's file, or a field as in json:label; null: cls
target_kind: null
label_separator: ;
transform:  # a function that makes a sample from the bytes of its files
  _target_: null
interleave: 32  # how many blocks of samples are read at a time
mix: null
val_fraction: 0.0
split_seed: 0
max_skipped: 0.05
allow_overlap: false
verbatim: false
skip_unlabelled: false
join_rows: false
workers: auto
cache_dir: null
max_length: null  # in tokens; null: the model's own, and at most 8192, or 512 for the windows of a text
size: null
resize: null
interpolation: null
mean: null
std: null
crop_scale: [0.08, 1.0]
flip: true
decode: auto
cache: false
