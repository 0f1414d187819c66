# @package _global_
defaults:
  - /shared_options@datamodule
  - _self_
  - override /augment@_global_.augment: segmentation

datamodule:
  _target_: datamodules.DetectionDataModule
  style: torchvision
  box_format: null
  instance_masks: false
  mosaic: 0.0
  no_flip: []
  flip_labels: false
  tiles: null  # such as {size: 512, hop: 384}
augment:
  model: null  # a backbone's own image size is too small for detection
