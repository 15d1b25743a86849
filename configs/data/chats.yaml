_target_: trainer.data.chats.Chats
train: null  # a JSON Lines, JSON, Parquet or CSV file to train on, or the _target_ of a dataset or a stream
val: null  # the validation file
test: null  # the test file
input: null  # the column of the question or the conversation; null: found by its name
target: null  # the column of the answer; null: found by its name
train_on: assistant  # what is scored: assistant (all of its turns), last (its last turn) or all (every token)
chat_template: null  # a Jinja file to use in place of the model's template
packing: true  # lay samples end to end, if the model keeps them apart
max_length: null  # in tokens; null: 4096 or the model's limit, whichever is less; that limit if many chats are longer
mix: null  # if train is several named sets: the share of each, as in {web:3,code:1}; null: by their sizes
val_fraction: 0.05
split_seed: 0
ignore_extras: false  # go without a row's columns of reasoning, weights or verdicts, which are otherwise used or refused
max_skipped: 0.05  # the share of samples that may be left out, as those with an empty cell are
allow_overlap: false  # accept a val or test split of which more than 5% is in the training data
separator: null  # what separates the cells of a CSV file; null: found from the file
quote: null  # the character that quotes a cell; null: the double quote, and stray ones are refused
workers: 0
cache_dir: null
