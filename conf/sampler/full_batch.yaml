_target_: datamodules.FullBatchSampler
sampler: null
