_target_: trainer.models.recurrent.RecurrentModel
cell: lstm
layers: 1
embedding_size: 200
hidden_size: 200
dropout: 0.0
tied: false
init_range: 0.1
