_target_: trainer.tasks.causal_lm.CausalLM
ignore_extras: false  # go without the samples' weights, which are otherwise refused
