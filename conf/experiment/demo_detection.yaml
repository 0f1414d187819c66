# @package _global_
# For the images of `python -m datamodules.synthetic objects`.
defaults:
  - override /datamodule: detection
  - override /model: small

datamodule:
  image_size: 64
  batch_size: 16
augment:
  rescale: [0.8, 1.25]
model:
  name: test_resnet  # one of the smallest in timm
trainer:
  max_epochs: 4
