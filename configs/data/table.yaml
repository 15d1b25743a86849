_target_: trainer.data.table.open_table
train: null  # a CSV, TSV, JSON Lines or Parquet file to train on
val: null  # the validation file
test: null  # the test file
input: null  # the input's column, or a pair of columns
target: null  # the target's column, or several
target_kind: null  # class, labels, number or text; null: as the task needs
label_separator: ;  # what separates several labels in one cell
separator: null  # what separates the cells; null: found from the file
quote: null  # the character that quotes a cell; null: the double quote, and stray ones are refused
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
val_fraction: 0.2
split_seed: 0
max_skipped: 0.05  # the share of samples that may be left out, as those with an empty cell are
allow_overlap: false  # accept a val or test split of which more than 5% is in the training data
verbatim: false  # take labels and inputs as they are typed, even where they look like a mistake
skip_unlabelled: false  # for several labels: skip a row whose cell is empty, instead of reading it as no label
join_rows: false  # for a language model: join the rows into one text, so that a row sees the one before it
workers: auto
cache_dir: null
max_length: null  # in tokens; null: the model's own, and at most 8192, or 512 for the windows of a text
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
