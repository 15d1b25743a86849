# A language model learns a teacher's probabilities for each next token.
_target_: trainer.tasks.distill.Distill
teacher: null  # a name on the Hugging Face hub, or a local folder; it must have the model's tokens
on_policy: false  # learn on the model's own answers to the data's prompts
loss: auto  # forward_kl, reverse_kl, jsd or a function as in my.loss; auto: reverse_kl if on_policy, else forward_kl
temperature: 1.0  # of both models' probabilities, and of the sampling
max_new_tokens: 512
sampler: null
rewards: null
reward_weights: null
