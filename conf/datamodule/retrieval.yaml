defaults:
  - /shared_options@_here_
  - _self_

_target_: datamodules.RetrievalDataModule
val_split_by: class
eval_views: null
combine: sum
protocol: null
average_precision: null
recall_at: [1, 2, 4, 5, 8, 10]
distance: cosine
