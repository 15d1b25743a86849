# Input texts, each with the text that the model is to generate.
_target_: trainer.data.text_pairs.TextPairs
train: null  # a JSON Lines, JSON, Parquet, Arrow or CSV file to train on, or a data set
val: null
test: null
subset: null
revision: null
input: null  # the input's column
target: null  # the column of the text that the model is to give
prefix: ''  # what is put before each input, such as T5's 'summarize: '
source_language: null  # for a translator that has language tags, such as NLLB: that of the inputs, as in fra_Latn
target_language: null  # the language of the targets, as in deu_Latn
max_length: null  # in tokens, for each of the two; null: the model's own, and at most 8192
mix: null
val_fraction: 0.05
split_seed: 0
separator: null
quote: null
max_skipped: 0.05
allow_overlap: false
workers: 0
cache_dir: null
