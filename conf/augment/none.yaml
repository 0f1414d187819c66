# The evaluation crop in training too.
defaults:
  - default
  - _self_

crop: center
hflip: 0.0
