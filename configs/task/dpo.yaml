_target_: trainer.tasks.dpo.DPO
beta: 0.1  # a higher one keeps the model closer to its reference
