# A GRU language model.
defaults:
  - lstm
  - _self_

cell: gru
