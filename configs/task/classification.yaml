_target_: trainer.tasks.classification.Classification
label_smoothing: 0.0  # the share of each target that is spread over all classes
class_weights: null  # each class's weight in the loss
mixup: 0.0  # mixup's alpha; 0: no mixup
cutmix: 0.0  # CutMix's alpha; 0: no CutMix
aux_weight: 0.3  # the weight of the loss of a model's auxiliary head
macro_f1: true  # report the mean F1 over the classes too
input_key: null  # where a batch that is a dict has the input; null: found by its name
target_key: null  # where it has the target; null: found by its name
ignore_extras: false  # go without the samples' weights and a model's own loss, which are otherwise refused
