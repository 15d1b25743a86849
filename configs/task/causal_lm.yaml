_target_: trainer.tasks.causal_lm.CausalLM
