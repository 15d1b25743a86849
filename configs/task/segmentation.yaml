# A class for each pixel.
_target_: trainer.tasks.segmentation.Segmentation
ignore_index: 255  # pixels with this label are not scored
aux_weight: 0.5
input_key: null
target_key: null
ignore_extras: false
