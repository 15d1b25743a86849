# Queries, each with its match and perhaps hard negatives.
_target_: trainer.data.text_tuples.TextTuples
train: null  # a JSON Lines, JSON, Parquet, Arrow or CSV file to train on, or a data set
val: null
test: null
subset: null
revision: null
input: null  # the column of the queries
target: null  # the column of their matches, or a list of it and columns of hard negatives
query_prompt: null  # what is put before each query, such as E5's 'query: '; null: the model's own
document_prompt: null  # what is put before each match and negative; null: the model's own
max_length: null  # in tokens, for each text; null: as in sentence-transformers, or else the model's own and at most 8192
mix: null
val_fraction: 0.05
split_seed: 0
separator: null
quote: null
max_skipped: 0.05
allow_overlap: false
workers: 0
cache_dir: null
