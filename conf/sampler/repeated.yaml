_target_: datamodules.RepeatedSampler
sampler: null
repeats: 3
truncate: true
