# The timm recipe of DeiT and Swin.
defaults:
  - default
  - _self_

auto_augment: rand-m9-mstd0.5-inc1
erase_prob: 0.25
