_target_: trainer.tasks.multilabel.Multilabel
threshold: 0.5  # the probability from which a label counts as predicted
input_key: null
target_key: null
ignore_extras: false  # go without the samples' weights and a model's own loss, which are otherwise refused
