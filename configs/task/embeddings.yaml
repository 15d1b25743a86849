_target_: trainer.tasks.embeddings.Embeddings
scale: 20.0  # the factor of the cosine similarities in the loss
pooling: null  # mean, cls or lasttoken; null: the model's own, and else mean
