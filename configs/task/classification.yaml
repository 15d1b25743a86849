_target_: trainer.tasks.classification.Classification
label_smoothing: 0.0
class_weights: null
mixup: 0.0
cutmix: 0.0
aux_weight: 0.3
input_key: null
target_key: null
