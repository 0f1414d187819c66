_target_: datamodules.EpochSampler
sampler: null
steps: null
passes: null
