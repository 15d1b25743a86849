# Any number of labels for each sample.
_target_: trainer.tasks.multilabel.Multilabel
threshold: 0.5  # the probability from which a label counts as predicted
input_key: null
target_key: null
ignore_extras: false
