_target_: datamodules.ChainSampler
samplers: null
batch_sizes: null
mode: sequential
weights: null
