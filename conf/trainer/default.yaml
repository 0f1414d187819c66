# Add any other Trainer argument with a plus, as in +trainer.strategy=ddp_spawn
_target_: pytorch_lightning.Trainer
accelerator: auto
devices: 1
num_nodes: 1
precision: 32-true
max_epochs: 10
max_steps: -1
accumulate_grad_batches: 1
gradient_clip_val: null
limit_train_batches: null
limit_val_batches: null
check_val_every_n_epoch: 1
log_every_n_steps: 1
fast_dev_run: false
enable_progress_bar: true
enable_model_summary: false
