# Quick enough to train on a CPU.
defaults:
  - resnet18
  - _self_

name: resnet10t
lr: 0.002
