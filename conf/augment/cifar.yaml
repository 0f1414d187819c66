# For images of 32 pixels or so.
defaults:
  - default
  - _self_

crop: padded
