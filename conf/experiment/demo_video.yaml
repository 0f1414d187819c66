# @package _global_
# For the clips of `python -m datamodules.synthetic videos`.
defaults:
  - override /datamodule: video
  - override /model: small

datamodule:
  image_size: 48
  batch_size: 16
  num_frames: 8
  frame_stride: 2
  no_flip: [left, right]
augment:
  scale: [0.6, 1.0]
trainer:
  max_epochs: 15
