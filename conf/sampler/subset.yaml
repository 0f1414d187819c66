_target_: datamodules.SubsetSampler
sampler: null
count: null
share: null
per_class: null
seed: 0
