# A random resized crop and a flip, with the model's own preprocessing.
_target_: datamodules.Augment
size: null
crop: null  # resized; in segmentation rescaled, in detection jittered, and for regression the whole picture
scale: [0.08, 1.0]
ratio: [0.75, 1.3333333333333333]
rescale: [0.5, 2.0]
short_side: null
padding: 4
padding_mode: black
hflip: null  # 0.5, or for regression 0
vflip: 0.0
quarter_turns: false
rotate: 0.0
mosaic: 0.0
auto_augment: null
color_jitter: null
color_jitter_prob: 1.0
force_color_jitter: false
grayscale_prob: 0.0
blur_prob: 0.0
solarize_prob: 0.0
erase_prob: 0.0
erase_mode: pixel
erase_count: 1
model: ${oc.select:model.name,null}
interpolation: null
mean: null
std: null
crop_pct: null
crop_mode: null
eval_size: null
eval_short_side: null
backend: fast
