# Plain text for a recurrent language model.
_target_: trainer.data.text.Text
root: ???  # a text file, or a folder with train, valid and test files
workers: 0
level: word  # what a token is: word or char
steps: 20  # tokens per sample, and so how far gradients reach back
eval_streams: 32  # the number of parallel streams in evaluation
max_vocabulary: null  # the most tokens in the vocabulary; null: no limit
min_count: 1  # how often a token must occur to be in the vocabulary
keep_blank_lines: null  # keep empty lines as an end-of-line token; null: false for words and true for characters
held_out_fraction: 0.05  # the share of a single file that val and test each take
cache_dir: null
