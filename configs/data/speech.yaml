# Sound clips, each with its transcript.
_target_: trainer.data.speech.Speech
train: null  # a CSV, JSON Lines, Parquet or Arrow file to train on, or a data set
val: null
test: null
subset: null
revision: null
input: audio  # the column of the clips, or of their paths
target: text  # the column of the transcripts
root: null  # the folder that the paths start from; null: the table's own
source_language: null  # the language that is spoken, as in de or german; a model that knows many must be told
target_language: null  # en makes Whisper translate; null: the language that is spoken
mix: null
val_fraction: 0.05
split_seed: 0
separator: null
quote: null
max_skipped: 0.05
allow_overlap: false
workers: auto
cache_dir: null
