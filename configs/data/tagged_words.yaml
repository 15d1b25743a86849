_target_: trainer.data.tagged_words.TaggedWords
train: null  # a JSON Lines, JSON, Parquet or CSV file to train on
val: null  # the validation file
test: null  # the test file
input: null  # the column of the words
target: null  # the column of their tags
labels: null  # the names of the tags in the order of their numbers; null: the tags are names
max_length: null  # in tokens; null: the model's own, and at most 512
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
val_fraction: 0.1
split_seed: 0
max_skipped: 0.05  # the share of samples that may be left out, as those with an empty cell are
allow_overlap: false  # accept a val or test split of which more than 5% is in the training data
separator: null  # what separates the cells of a CSV file; null: found from the file
quote: null  # the character that quotes a cell; null: the double quote, and stray ones are refused
workers: 0
cache_dir: null
