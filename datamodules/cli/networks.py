"""Any timm model, built for the sizes that a DataModule gives."""

import functools
import math
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from omegaconf import DictConfig, OmegaConf
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torchvision.models.detection import FCOS, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from datamodules.augment.model_configs import model_config
from datamodules.errors import SettingError, suggest
from datamodules.samplers.nesting import changes_size
from datamodules.settings import Size, as_size
from datamodules.tasks.base import DataModule

STACKED_FRAMES = 4


def create_network(config: DictConfig, dm: DataModule, *, frames: int = 1, **arguments: Any) -> Any:
    name, arguments["in_chans"] = config.name, frames * dm.num_channels
    if ":" not in name and not timm.is_model(name):
        raise SettingError(f"model.name={name!r} is not a timm model.{suggest(name, timm.list_models())}")
    size, dynamic = dm.make_shape(training=False).size, False
    known = model_config(name) if ":" not in name or name.startswith("hf") else {}
    if known.get("fixed_input_size"):
        augment = dm.make_augment()
        size = as_size("eval_size", augment.eval_size or size)
        arguments["img_size"] = size if size[0] != size[1] else size[0]
        needed = changes_size(dm.sampler) or augment.crop_mode == "own"
        several = getattr(dm, "eval_views", None) or not isinstance(getattr(dm, "views", 1), int)
        dynamic = bool(needed or several or augment.size or augment.eval_size)
    arguments |= OmegaConf.to_object(config.options or OmegaConf.create({}))  # type: ignore[arg-type]
    network = _create(config, {"dynamic_img_size": True} | arguments) if dynamic else None
    if network is not None and any(getattr(module, "dynamic_img_size", False) for module in network.modules()):
        for module in network.modules():
            if isinstance(module, PatchEmbed) and not module.dynamic_img_pad:
                module.register_forward_pre_hook(_require_whole_patches)
        return network
    if dynamic and needed:
        _refuse_sizes(name)
    network = _create(config, arguments)
    if dynamic:  # the views may well all have the one size
        network.register_forward_pre_hook(functools.partial(_require_size, name, size))
    return network


def _create(config: DictConfig, arguments: dict[str, Any]) -> Any:
    try:
        return timm.create_model(config.name, pretrained=config.pretrained, **arguments)
    except (TypeError, RuntimeError, OSError) as error:
        if "dynamic_img_size" in str(error) and "dynamic_img_size" not in (config.options or ()):
            return None
        raise SettingError(
            f"Cannot build model.name={config.name!r}: {error}. Check model.options and model.pretrained."
        ) from None


def _refuse_sizes(name: str) -> None:
    raise SettingError(
        f"model.name={name!r} takes one input size, but the sampler, `views` or `eval_views` gives several. "
        "Use a convolutional model or a ViT, or a single size."
    )


def _require_size(name: str, size: Size, network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if inputs[0].shape[-2:] != size:
        _refuse_sizes(name)


def pooled(network: Any, inputs: Tensor) -> Tensor:
    """What a network's last layer sees, as one row for each sample."""
    if isinstance(network, EarlyFusion):
        return network(inputs, lambda images: pooled(network.network, images))
    if hasattr(network, "forward_head"):
        return network.forward_head(network.forward_features(inputs), pre_logits=True)
    backbone = network.backbone if isinstance(network, Pyramid | Levels) else network
    return backbone(inputs)[-1].mean((1, 2) if getattr(backbone, "output_fmt", None) == "NHWC" else (2, 3))


def _require_whole_patches(embedding: PatchEmbed, inputs: tuple[Tensor, ...]) -> None:
    (height, width), (rows, columns) = inputs[0].shape[-2:], embedding.patch_size
    if height % rows or width % columns:
        raise SettingError(
            f"The model cuts its input into patches of {rows} x {columns}, but got {height} x {width} pixels. "
            f"Make `image_size` and any `eval_views` sizes multiples of {rows}, and with a multi-scale sampler "
            f"set sampler.divisor={rows}."
        )


class EarlyFusion(nn.Module):
    """Makes an image model see motion: each run of four frames is one image with all their channels."""

    def __init__(self, network: nn.Module, *, time_second: bool) -> None:
        super().__init__()
        self.network, self._time_second = network, time_second

    def forward(self, clips: Tensor | list[Tensor], function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        if isinstance(clips, list):  # SlowFast's pathways
            return torch.stack([self.forward(each, function) for each in clips]).mean(0)
        frames = clips if self._time_second else clips.transpose(1, 2)
        count = frames.shape[1]
        frames = frames[:, [min(at, count - 1) for at in range(count + -count % STACKED_FRAMES)]]
        scores = (function or self.network)(frames.reshape(-1, frames.shape[2] * STACKED_FRAMES, *frames.shape[-2:]))
        return scores.view(len(clips), -1, scores.shape[1]).mean(1)


class Pyramid(nn.Module):
    """Scores each pixel from the sum of a backbone's feature maps, as a feature pyramid does (Lin et al., 2017)."""

    def __init__(self, backbone: Any, num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.backbone, self._channels_last = backbone, getattr(backbone, "output_fmt", None) == "NHWC"
        self.sides = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in backbone.feature_info.channels())
        self.head = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, num_classes, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        maps = [each.permute(0, 3, 1, 2) if self._channels_last else each for each in self.backbone(images)]
        total, *finer = [side(each) for side, each in zip(self.sides, maps)][::-1]
        for each in finer:
            total = each + F.interpolate(total, each.shape[-2:], mode="bilinear")
        return F.interpolate(self.head(total), images.shape[-2:], mode="bilinear")


class Levels(nn.Module):
    """A backbone's feature maps from a stride of 8 on, and a coarser one, as torchvision's detectors take them."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone, self._channels_last = backbone, getattr(backbone, "output_fmt", None) == "NHWC"
        strides, channels = backbone.feature_info.reduction(), backbone.feature_info.channels()
        self._chosen = {stride: at for at, stride in enumerate(strides) if stride >= min(8, strides[-1])}
        self.strides, widths = [*self._chosen, 2 * strides[-1]], [channels[at] for at in self._chosen.values()]
        self.out_channels = min(32 * math.ceil(max(widths[0], 64) / 32), 256)  # FCOS normalises in 32 groups
        self.pyramid = FeaturePyramidNetwork(widths, self.out_channels, LastLevelMaxPool())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = [each.permute(0, 3, 1, 2) if self._channels_last else each for each in self.backbone(images)]
        return self.pyramid({str(level): maps[at] for level, at in enumerate(self._chosen.values())})


def create_detector(config: DictConfig, dm: DataModule, num_classes: int, *, masks: bool) -> Any:
    """torchvision's FCOS, or for instance masks its Mask R-CNN, on a timm backbone."""
    levels, count = Levels(create_network(config, dm, features_only=True)), dm.num_channels
    known, stride, size = levels.backbone.pretrained_cfg, levels.strides[-2], dm.make_shape(training=False).size
    if known.get("fixed_input_size") and any(side % stride for side in size):  # the detector would pad it
        raise SettingError(
            f"model.name={config.name!r} takes one input size, and {size[0]} x {size[1]} does not fit its grid. Make "
            f"datamodule.image_size a multiple of {stride}."
        )
    own = {name: known[name] for name in ("mean", "std")}
    scale = {f"image_{name}": each if len(each) == count else [sum(each) / len(each)] for name, each in own.items()}
    if masks:
        anchors = AnchorGenerator([(4 * each,) for each in levels.strides], [(0.5, 1, 2)] * len(levels.strides))
        network = MaskRCNN(levels, num_classes, rpn_anchor_generator=anchors, **scale)
    else:
        anchors = AnchorGenerator([(each,) for each in levels.strides], [(1,)] * len(levels.strides))
        network = FCOS(levels, num_classes, anchor_generator=anchors, **scale)
        nn.init.ones_(network.head.regression_head.bbox_reg.bias)  # from 0, the ReLU after it may never open
    network.transform.resize = _unchanged  # the DataModule chooses the size, perhaps anew for each step
    network.transform.size_divisible = stride
    return network


def _unchanged(image: Tensor, target: Any) -> tuple[Tensor, Any]:
    return image, target


def limit_detections(detector: Any, limit: int) -> None:
    if isinstance(detector, FCOS):
        detector.detections_per_img, detector.topk_candidates = limit, 10 * limit
    else:
        detector.roi_heads.detections_per_img = limit
        detector.rpn._pre_nms_top_n["testing"] = detector.rpn._post_nms_top_n["testing"] = 10 * limit
