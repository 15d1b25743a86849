# Texts, images or their paths, with their targets, in a table.
_target_: trainer.data.table.open_table
train: null  # a CSV, TSV, JSON Lines, JSON, Parquet or Arrow file to train on, or a data set
val: null
test: null
subset: null
revision: null
input: null  # the input's column, or a pair of columns
target: null  # the target's column, or several
target_kind: null
label_separator: ;
separator: null
quote: null
mix: null
val_fraction: 0.2
split_seed: 0
max_skipped: 0.05
allow_overlap: false
verbatim: false
skip_unlabelled: false
join_rows: false
workers: auto
cache_dir: null
max_length: null  # in tokens; null: the model's own, and at most 8192, or 512 for the windows of a text
root: null  # the folder that the paths of images start from; for a language model, a folder of text files
size: null
resize: null
interpolation: null
mean: null
std: null
crop_scale: [0.08, 1.0]
flip: true
decode: auto
cache: false
