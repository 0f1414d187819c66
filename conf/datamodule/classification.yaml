defaults:
  - /shared_options@_here_
  - _self_

_target_: datamodules.ClassificationDataModule
views: 1  # or simclr, dino, fixmatch
eval_views: null
masking: null
no_flip: []
flip_labels: false
