_target_: datamodules.ShardSampler
lanes: 64
window: 4
drop_last: true
