# Direct preference optimisation.
_target_: trainer.tasks.dpo.DPO
beta: 0.1  # a higher beta keeps the model closer to its reference
