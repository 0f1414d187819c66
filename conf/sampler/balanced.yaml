_target_: datamodules.BalancedSampler
samples_per_class: 4
