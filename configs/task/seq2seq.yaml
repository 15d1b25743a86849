# Text from text, with an encoder and a decoder.
_target_: trainer.tasks.seq2seq.Seq2Seq
metric: chrf  # how generated texts are scored: chrf, rouge, or null to generate none
beams: null  # the width of the beam search; null: the model's own
