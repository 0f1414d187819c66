defaults:
  - /shared_options@_here_
  - _self_

_target_: datamodules.VideoDataModule
num_frames: 16
frame_stride: null
fps: null
segments: false
short_videos: loop
train_clips: 1
eval_clips: 1
eval_crops: 1
axes: CTHW
no_flip: []
flip_labels: false
views: 1
masking: null
slowfast_alpha: null
windows: null  # such as {seconds: 2, hop: 1}
frame_rate: null
time_unit: null
