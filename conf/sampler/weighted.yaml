_target_: datamodules.WeightedSampler
power: 1.0
class_weights: null
sample_weights: null
