# Direct preference optimisation, or one of its kin.
_target_: trainer.tasks.dpo.DPO
loss: dpo  # dpo, ipo, simpo, orpo, or a function of Pairs as in my.loss
beta: null  # the scale of the rewards, or orpo's weight of the odds; null: 2 for simpo, and else 0.1
gamma: null  # the margin of simpo; null: half of beta
reference: true  # false spares a loss of your own the reference model
rewards: null
reward_weights: null
