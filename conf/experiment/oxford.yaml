# @package _global_
# For `evaluate` on Oxford or Paris: queries cut to their box, whole images at three scales.
# For the million-distractor setting, add datamodule.distractors=revisitop1m/
defaults:
  - override /datamodule: retrieval

datamodule:
  eval_batch_size: 1
  eval_views: [box, "max_side:1024", "scales:1,0.7071,0.5"]
  normalize_views: true
  recall_at: [1, 5, 10]
model:
  name: resnet50.a1_in1k
  pretrained: true
