_target_: trainer.data.text_pairs.TextPairs
train: null  # a JSON Lines, JSON, Parquet or CSV file to train on
val: null  # the validation file
test: null  # the test file
input: null  # the input's column
target: null  # the column of the text that the model is to give
prefix: ''  # what is put before each input, such as T5's 'summarize: '
source_language: null  # for a translator that has language tags, such as NLLB: that of the inputs, as in fra_Latn
target_language: null  # and that of the targets
max_length: null  # in tokens, for each of the two; null: the model's own, and at most 8192
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
val_fraction: 0.05
split_seed: 0
separator: null  # what separates the cells of a CSV file; null: found from the file
quote: null  # the character that quotes a cell; null: the double quote, and stray ones are refused
max_skipped: 0.05  # the share of samples that may be left out, as those with an empty cell are
allow_overlap: false  # accept a val or test split of which more than 5% is in the training data
workers: 0
cache_dir: null
