# A contrastive loss over the whole batch, for text embeddings.
_target_: trainer.tasks.embeddings.Embeddings
scale: null  # the factor of the similarities in the loss; null: 20, or 1 for those of vectors that are not normalised
pooling: null  # mean, cls or lasttoken; null: the model's own, and else mean
