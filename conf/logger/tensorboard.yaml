# Needs: pip install tensorboard
tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: ${hydra:runtime.output_dir}
  name: tensorboard
  version: ""
  default_hp_metric: false
