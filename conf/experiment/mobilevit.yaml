# @package _global_
# MobileViT with its variable-batch sampler.
defaults:
  - override /sampler: multi_scale
  - override /mixup: mixup

datamodule:
  image_size: 256
  batch_size: 128
augment:
  interpolation: bilinear
mixup:
  prob: 0.0  # label smoothing alone
model:
  name: mobilevit_s
  lr: 0.002
  weight_decay: 0.01
  warmup: 0.01
trainer:
  max_epochs: 300
