# Images in one folder for each class.
_target_: trainer.data.image_folder.ImageFolder
root: ???  # a folder of class folders, or of train/ and val/
layout: auto  # auto; classes: each folder in root is a class; splits_if_any: ignore folders beside the splits
workers: auto
decode: auto
size: null
resize: null
interpolation: null
mean: null  # each channel's mean, or estimate to compute it from 500 images; null: the model's, or ImageNet's
std: null  # each channel's standard deviation, or estimate; null: the model's, or ImageNet's
range: null  # [black,white] for grey images of more than 8 bits, or by_image; null: found from 500 images
crop_scale: [0.08, 1.0]
flip: true
trivial_augment: false  # apply TrivialAugment to the training images
erase: 0.0  # the probability of random erasing
balanced: false  # draw all classes equally often
val_fraction: 0.2
split_seed: 0
cache: false
cache_dir: null
