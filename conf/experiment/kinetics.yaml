# @package _global_
# MViT's augmentation on 16 frames at stride 4, scored on 5 clips by 3 crops. For SlowFast's, see slowfast.yaml.
defaults:
  - override /datamodule: video
  - override /augment: randaugment
  - override /mixup: mixup_cutmix

datamodule:
  image_size: 224
  batch_size: 8
  eval_batch_size: 1
  num_frames: 16
  frame_stride: 4
  eval_clips: 5
  eval_crops: 3
augment:
  auto_augment: rand-m7-n4-mstd0.5-inc1
  crop_pct: 1.0
model:
  name: resnet50.a1_in1k
  pretrained: true
  lr: 0.0003
trainer:
  max_epochs: 50
