# A tag for each word.
_target_: trainer.tasks.token_classification.TokenClassification
