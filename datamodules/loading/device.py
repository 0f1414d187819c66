"""Finishes batches on the training device, on a side stream and one batch ahead of the model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from datamodules.batch import Batch
from datamodules.errors import SettingError
from datamodules.loading.builder import Builder
from datamodules.loading.parcel import Parcel, Stack
from datamodules.loading.workers import attempt
from datamodules.transforms import tensor_kernels


def jpeg_decoder() -> Callable[..., Any]:
    try:
        from torchcodec.decoders import decode_jpeg
    except ImportError:
        raise SettingError("decode='device' needs TorchCodec. Run: pip install 'torchcodec>=1.0'") from None
    return decode_jpeg


def deliver(parcels: Iterator[Any], builder: Builder, device: torch.device) -> Iterator[tuple[Any, Any]]:
    """Each parcel, or the error in its place, with what the loader should yield for it."""
    if device.type != "cuda":
        for parcel in parcels:
            yield _unpack(parcel, builder, device)
        return
    side, waiting = torch.cuda.Stream(device), []
    for parcel in parcels:
        with torch.cuda.stream(side):
            waiting.append((_unpack(parcel, builder, device), side.record_event()))
        if len(waiting) == 2:
            yield _hand_over(*waiting.pop(0), device)
    for entry in waiting:
        yield _hand_over(*entry, device)


def _hand_over(delivery: tuple[Any, Any], ready: Any, device: torch.device) -> tuple[Any, Any]:
    main = torch.cuda.current_stream(device)
    main.wait_event(ready)
    if isinstance(delivery[1], Batch):
        for leaf in tree_leaves(vars(delivery[1])):
            if isinstance(leaf, Tensor):
                leaf.record_stream(main)  # or the side stream could reuse its memory while the model reads it
    return delivery


def _unpack(parcel: Any, builder: Builder, device: torch.device) -> tuple[Any, Any]:
    if not isinstance(parcel, Parcel):
        return parcel, None
    if builder.collate is not None:
        return parcel, parcel.value
    for stack in parcel.stacks:
        stack.pixels = stack.pixels.to(device, non_blocking=True)
        if stack.deferred and not _decode(stack, device):
            # The CPU decoder finds out which file is at fault.
            return _unpack(attempt(replace(builder, defers=False), parcel.work), builder, device)
        if stack.finish is not None:
            out = torch.empty_like(stack.pixels, dtype=torch.uint8 if stack.finish.as_uint8 else torch.float32)
            stack.finish(stack.pixels, out)
            stack.pixels = out
    batch = builder.batch(parcel)
    parcel.stacks, parcel.inputs = [], None
    return parcel, batch if device.type == "cpu" else batch.to(device, non_blocking=True)


def _decode(stack: Stack, device: torch.device) -> bool:
    decode = jpeg_decoder()
    try:
        images = decode([data for _, data, _ in stack.deferred], device=device)
    except RuntimeError:
        return False
    for image, (row, _, view) in zip(images, stack.deferred):
        stack.pixels[row, 0, 0] = tensor_kernels.render(image, view)
    return True
