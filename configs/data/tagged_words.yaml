# Sentences with a tag for each word.
_target_: trainer.data.tagged_words.TaggedWords
train: null  # a JSON Lines, JSON, Parquet, Arrow or CSV file to train on, or a data set
val: null
test: null
subset: null
revision: null
input: null  # the column of the words
target: null  # the column of their tags
labels: null  # the names of the tags in the order of their numbers; null: the tags are names
max_length: null  # in tokens; null: the model's own, and at most 512
mix: null
val_fraction: 0.1
split_seed: 0
max_skipped: 0.05
allow_overlap: false
separator: null
quote: null
workers: 0
cache_dir: null
