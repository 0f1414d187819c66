defaults:
  - mixup
  - _self_

mixup_alpha: 0.8
cutmix_alpha: 1.0
