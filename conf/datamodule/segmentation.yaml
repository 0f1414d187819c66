defaults:
  - /shared_options@_here_
  - _self_
  - override /augment@_global_.augment: segmentation

_target_: datamodules.SegmentationDataModule
masks: null
ignore_index: 255
mask_values: null
tiles: null  # such as {size: 512, hop: 384}
