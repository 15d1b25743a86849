_target_: trainer.models.classic.OverFeat
dropout: 0.5
