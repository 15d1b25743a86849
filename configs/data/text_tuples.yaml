_target_: trainer.data.text_tuples.TextTuples
train: null  # a JSON Lines, JSON, Parquet or CSV file to train on
val: null  # the validation file
test: null  # the test file
input: null  # the column of the queries
target: null  # the column of their matches, or a list of it and columns of hard negatives
query_prompt: null  # what is put before each query, such as E5's 'query: '; null: the model's own
document_prompt: null  # what is put before each match and negative; null: the model's own
max_length: null  # in tokens, for each text; null: as in sentence-transformers, or else the model's own and at most 8192
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
val_fraction: 0.05
split_seed: 0
separator: null  # what separates the cells of a CSV file; null: found from the file
quote: null  # the character that quotes a cell; null: the double quote, and stray ones are refused
max_skipped: 0.05  # the share of samples that may be left out, as those with an empty cell are
allow_overlap: false  # accept a val or test split of which more than 5% is in the training data
workers: 0
cache_dir: null
