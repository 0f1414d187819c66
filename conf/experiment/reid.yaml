# @package _global_
# Person re-identification: 16 people by 4 images, at 256 x 128.
# Most benchmarks have no validation split. To choose a best.ckpt, add datamodule.val_split=0.1
defaults:
  - override /datamodule: retrieval
  - override /sampler: balanced

datamodule:
  image_size: [256, 128]
  batch_size: 64
  protocol: reid
  recall_at: [1, 5, 10]
  eval_views: [resize, two_flip]
augment:
  crop: padded
  padding: 10
  erase_prob: 0.5
model:
  name: resnet50.a1_in1k
  pretrained: true
  lr: 0.00035
  weight_decay: 0.0005
trainer:
  max_epochs: 60
  check_val_every_n_epoch: 10
