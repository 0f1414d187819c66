early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: ${monitor}
  mode: ${monitor_mode}
  patience: 5
  min_delta: 0.0
