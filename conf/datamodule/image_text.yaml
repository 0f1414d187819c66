defaults:
  - /shared_options@_here_
  - _self_

_target_: datamodules.ImageTextDataModule
tokenizer: null  # such as {_target_: transformers.AutoTokenizer.from_pretrained, _args_: [NAME]}
