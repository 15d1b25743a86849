# The fast variant of OverFeat.
_target_: trainer.models.classic.OverFeat
dropout: 0.5
