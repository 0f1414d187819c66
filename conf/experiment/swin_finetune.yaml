# @package _global_
# Fine-tuning with the Swin Transformer's augmentation.
defaults:
  - override /augment: randaugment
  - override /mixup: mixup_cutmix

datamodule:
  image_size: 224
  batch_size: 128
augment:
  interpolation: bicubic
  color_jitter: 0.4  # used only with auto_augment=null
  crop_pct: swin  # 0.875 up to 224 pixels, 0.95 above
model:
  name: swin_tiny_patch4_window7_224
  pretrained: true
  options: {drop_path_rate: 0.2}
  lr: 0.0001
trainer:
  max_epochs: 30
  gradient_clip_val: 5.0
