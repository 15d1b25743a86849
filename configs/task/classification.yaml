# One class for each sample, with cross-entropy.
_target_: trainer.tasks.classification.Classification
label_smoothing: 0.0  # in training, the share of each target that is spread over all classes
class_weights: null  # each class's weight in the loss
mixup: 0.0  # mixup's alpha; 0: no mixup
cutmix: 0.0  # CutMix's alpha; 0: no CutMix
aux_weight: 0.3
macro_f1: true  # report the mean F1 over the classes too
input_key: null
target_key: null
ignore_extras: false
