_target_: datamodules.ShuffleSampler
shuffle: true
drop_last: true
