defaults:
  - /shared_options@_here_
  - _self_

_target_: datamodules.ClassificationDataModule
views: 1
masking: null
