_target_: null  # your own LightningModule, as module.Class
name: resnet18  # any timm model, or hf-hub:OWNER/NAME
pretrained: false
options: null  # for timm.create_model, such as {drop_path_rate: 0.1}
embedding_size: null  # retrieval: a linear layer after the pooled features
optimizer: adamw
lr: 0.001
weight_decay: 0.05
warmup: 0.05  # the share of all steps
