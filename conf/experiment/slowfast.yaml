# @package _global_
# The data of SlowFast 8x8 on Kinetics: 32 frames at every second one of 30 a second, scored on 10 clips by 3 crops.
# Inputs are [slow, fast]. Give your SlowFast network as model._target_; the built-in model averages the two.
defaults:
  - override /datamodule: video

datamodule:
  image_size: 224
  batch_size: 8
  eval_batch_size: 1
  num_frames: 32
  fps: 15
  short_videos: hold
  slowfast_alpha: 4
  eval_clips: 10
  eval_crops: 3
augment:
  model: null
  short_side: [256, 320]
  eval_size: 256
  interpolation: bilinear
  mean: [0.45, 0.45, 0.45]
  std: [0.225, 0.225, 0.225]
trainer:
  max_epochs: 196
