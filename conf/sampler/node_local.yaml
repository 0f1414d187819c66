_target_: datamodules.NodeLocalSampler
sampler: null
