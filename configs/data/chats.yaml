# Conversations or preference pairs, rendered by the model's chat template.
_target_: trainer.data.chats.Chats
train: null  # a JSON Lines, JSON, Parquet, Arrow or CSV file, a data set, or the _target_ of a dataset or a stream
val: null
test: null
subset: null
revision: null
input: null  # the column of the question or the conversation; null: found by its name
target: null  # the column of the answer; null: found by its name
root: null  # the folder that the paths of images start from; null: the file's own
train_on: assistant  # what is scored: assistant (all of its turns), last (its last turn) or all (every token)
chat_template: null  # a Jinja file to use in place of the model's template
packing: true  # lay samples end to end, if the model keeps them apart
max_length: null  # in tokens; null: 4096, or the model's limit if that is less or if many chats are longer
mix: null
val_fraction: 0.05
split_seed: 0
ignore_extras: false  # leave out columns of reasoning, weights or verdicts, which are otherwise used or refused
max_skipped: 0.05
allow_overlap: false
separator: null
quote: null
workers: auto
cache_dir: null
