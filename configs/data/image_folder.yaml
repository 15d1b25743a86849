_target_: trainer.data.image_folder.ImageFolder
root: ???
layout: auto
workers: auto
decode: auto
# null: as the pretrained model asks, or else as is usual for ImageNet.
size: null
resize: null
interpolation: null
mean: null
std: null
range: null  # black and white in images of more than 8 bits; null: judged from the training images
crop_scale: [0.08, 1.0]
flip: true
trivial_augment: false
erase: 0.0
balanced: false
val_fraction: 0.2
split_seed: 0
cache: false
cache_dir: null
