# Next-token prediction with a recurrent model.
_target_: trainer.tasks.language_model.LanguageModel
fused_loss: true  # compute the output layer and the loss together, which is faster
