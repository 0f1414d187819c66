defaults:
  - resnet18
  - _self_

name: resnet18.a1_in1k
pretrained: true
lr: 0.002
