_target_: trainer.data.image_folder.ImageFolder
root: ???  # a folder of class folders, or of train/ and val/
layout: auto  # auto, classes or splits_if_any: what the folders in root are
workers: auto  # loader processes per rank; 0: the rank loads its own data; auto: by its cores
decode: auto  # where training images are decoded: auto, cpu or gpu
size: null  # the side of the crop; null: the pretrained model's, or 224
resize: null  # the short side before evaluation's crop; null: the model's, or 256
interpolation: null  # the resizing filter; null: the model's, or bilinear
mean: null  # each channel's mean; null: the model's, or ImageNet's
std: null  # each channel's standard deviation; null: the model's, or ImageNet's
range: null  # black and white in images of more than 8 bits; null: judged from the training images
crop_scale: [0.08, 1.0]  # the least and the most of the area that a random crop keeps
flip: true  # mirror the training images at random
trivial_augment: false  # apply TrivialAugment to the training images
erase: 0.0  # the probability of random erasing
balanced: false  # draw all classes equally often
val_fraction: 0.2  # the share of each class that is held out if there is no validation data
split_seed: 0  # the seed that chooses the held-out samples
cache: false  # keep the decoded images in cache_dir
cache_dir: null  # the folder for caches and indexes; null: ~/.cache/ddp-trainer
