# @package _global_
# For the images of `python -m datamodules.synthetic images`.
defaults:
  - override /model: small

datamodule:
  image_size: 64
augment:
  scale: [0.6, 1.0]
trainer:
  max_epochs: 5
