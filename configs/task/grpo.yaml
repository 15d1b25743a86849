# Reinforcement learning from rewards for the model's own answers.
_target_: trainer.tasks.grpo.GRPO
rewards: null  # functions in TRL's form, exact_match, or reward models, as in [my.correct,my.tidy]
reward_weights: null
generations: 8  # the answers to each prompt, which are compared with each other
max_new_tokens: 512
temperature: 1.0  # of the sampling, and of the probabilities in the loss
beta: 0.0  # the weight of the KL divergence from the model as it was at the start
loss: dapo  # dapo, dr_grpo, or a function of Tokens as in my.loss
sampler: null
