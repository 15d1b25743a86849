_target_: trainer.tasks.multilabel.Multilabel
threshold: 0.5
input_key: null
target_key: null
