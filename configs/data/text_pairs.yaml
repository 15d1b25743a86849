_target_: trainer.data.text_pairs.TextPairs
train: null  # a JSON Lines, JSON, Parquet or CSV file to train on
val: null  # the validation file
test: null  # the test file
input: null  # the input's column
target: null  # the column of the text that the model is to give
prefix: ''  # what is put before each input, such as T5's 'summarize: '
max_length: null  # in tokens, for each of the two; null: the model's own, and at most 512
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
val_fraction: 0.05
split_seed: 0
separator: null  # what separates the cells of a CSV file; null: found from the file
quote: '"'  # the character that quotes a cell
workers: 0
cache_dir: null
