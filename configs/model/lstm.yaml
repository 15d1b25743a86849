# An LSTM language model.
_target_: trainer.models.recurrent.RecurrentModel
cell: lstm  # lstm or gru
layers: 1  # the number of recurrent layers
embedding_size: 200  # the size of a token's embedding
hidden_size: 200  # the size of each layer's state
dropout: 0.0
tied: false  # use the embedding table as the output layer too
init_range: 0.1  # the initial weights are drawn uniformly within plus or minus this
