_target_: trainer.data.table.open_table
train: null  # a CSV, TSV, JSON Lines or Parquet file to train on
val: null  # the validation file
test: null  # the test file
input: null  # the input's column, or a pair of columns
target: null  # the target's column, or several
target_kind: null  # class, labels, number or text; null: as the task needs
label_separator: ;  # what separates several labels in one cell
separator: null  # what separates the cells; null: found from the file
quote: '"'  # the character that quotes a cell
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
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
