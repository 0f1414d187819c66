defaults:
  - _self_
  - augment: default  # first, so that a task can choose its own
  - datamodule: classification
  - mixup: none
  - sampler: default
  - model: resnet18
  - trainer: default
  - experiment: null
  - override hydra/job_logging: none

seed: 0
ckpt_path: null  # train: resume from it; evaluate, predict, search and preview: its weights
imports: []  # modules to import first, such as those that register datasets
save_every: null  # train: steps between checkpoints, besides one an epoch
monitor: null  # train: the validation score that picks best.ckpt; the first by default
monitor_mode: null  # min or max, if its name does not tell
callbacks: null  # train: add with +callbacks=early_stopping, or +callbacks.NAME._target_=module.Class
logger: null  # train: likewise, besides logs/metrics.csv
split: null  # evaluate, predict and preview
output: null  # evaluate, predict, search, preview and check: the file to write, or the folder for masks
features: false  # predict: write pooled features in place of scores
outputs: null  # evaluate and predict: "logits" or "probabilities", where your own model's outputs leave doubt
embeddings: null  # search: the .npz file to search in, as `evaluate` writes it
top: 10  # search: results for each image
refine: []  # search, and evaluate for retrieval: such as [whitening:128,query_expansion]
plot: null  # preview: batch, classes, schedule or results
seconds: 3  # bench: the length of each measurement

hydra:
  hydra_logging:
    root:
      level: WARNING  # or every library's notes would be printed
    loggers:
      hydra:
        level: INFO
  output_subdir: null  # `train` saves the config itself, without credentials
  job:
    name: datamodules
  help:
    template: |
      Usage: datamodules COMMAND [OVERRIDE ...]

      Groups (choose with group=option):

      $APP_CONFIG_GROUPS
      Settings (change with key=value):

      $CONFIG
