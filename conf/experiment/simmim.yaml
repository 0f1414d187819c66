# @package _global_
# Masked image modelling. The data needs no labels: datamodule.data='{train: photos/}'

datamodule:
  image_size: 192
  batch_size: 128
  masking:
    _target_: datamodules.Masking
    ratio: 0.6
    cell_size: 32
    patch_size: 4
augment:
  scale: [0.67, 1.0]
model:
  name: swin_tiny_patch4_window7_224
  options: {window_size: 6}
  lr: 0.0002
  warmup: 0.1
trainer:
  max_epochs: 100
  gradient_clip_val: 5.0
