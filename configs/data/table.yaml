_target_: trainer.data.table.open_table
train: null
val: null
test: null
input: null
target: null
target_kind: null  # null: as the task needs
label_separator: ;
separator: null  # null: found from the file
quote: '"'
val_fraction: 0.2
split_seed: 0
workers: auto
cache_dir: null
max_length: null  # in tokens; null: the model's own, and at most 512
root: null  # with it, the input column holds paths of images
size: null
resize: null
interpolation: null
mean: null
std: null
crop_scale: [0.08, 1.0]
flip: true
decode: auto
cache: false
