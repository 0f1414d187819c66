defaults:
  - /shared_options@_here_
  - _self_

_target_: datamodules.RetrievalDataModule
val_split_by: class
camera_pattern: null
distractors: null
eval_views: null
combine: sum
gem_power: 3.0
normalize_views: false
protocol: null
average_precision: null
recall_at: [1, 2, 4, 5, 8, 10]
distance: cosine
