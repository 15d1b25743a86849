# Next-token prediction with a Hugging Face model.
_target_: trainer.tasks.causal_lm.CausalLM
ignore_extras: false  # go without the samples' weights, which are otherwise refused
loss: cross_entropy  # cross_entropy, or a function of Tokens as in my.loss
rewards: null
reward_weights: null
