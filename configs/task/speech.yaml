# Text from speech, with an encoder and a decoder.
_target_: trainer.tasks.speech.SpeechToText
beams: 5  # the width of the beam search, as in transformers' pipeline; 1 is faster
normalize: true  # count errors in lower case and without punctuation
