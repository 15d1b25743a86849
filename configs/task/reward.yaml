# A reward model, which gives a chosen answer a higher score than a rejected one.
_target_: trainer.tasks.reward.RewardModelling
centering: 0.0  # the weight of a penalty that keeps the mean of a pair's scores near 0
