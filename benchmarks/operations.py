"""Counts what a batch asks of a device. PyTorch's meta device stands in for a GPU, so none is needed."""

import collections
from unittest import mock

import simplejpeg
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from datamodules.augment import device_rendering


class Counter(TorchDispatchMode):
    """Views and allocations start nothing on a device, and are left out. Uploads count as operations too.

    Reading a value back would raise an error, as the meta device has none.
    """

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter(operations=0, uploads=0, blocking=0)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs := kwargs or {}))
        given, made = (
            [x for x in tree_leaves(each) if isinstance(x, torch.Tensor)] for each in ((args, kwargs), result)
        )
        idle = function.is_view or function.__name__.startswith(("empty", "_unsafe_view"))
        if not idle and any(tensor.is_meta for tensor in made):
            uploads = any(tensor.is_cpu and tensor.ndim for tensor in given)
            waits = not (kwargs.get("non_blocking") or args[-1] is True)
            self.counts.update(operations=1, uploads=int(uploads), blocking=int(uploads and waits))
        return result


def _decoder(files, device):
    """TorchCodec decodes a batch in one call of its own, which cannot run here."""
    with _disable_current_modes():
        sizes = [simplejpeg.decode_jpeg_header(file.numpy())[:2] for file in files]
        return [torch.empty(3, *size, dtype=torch.uint8, device=device) for size in sizes]


def count(dm, batches=8):
    """The most that any batch needs, after the first, which also uploads the erasing noise."""
    dm.device, dm.num_workers, most = "meta", 0, {}
    pipeline, feed = dm.planner.make_pipeline("train", training=True), dm.planner.make_course().feed()
    with mock.patch.object(device_rendering, "jpeg_decoder", lambda: _decoder):
        for epoch in range(batches + 1):
            parcel = pipeline(next(feed.works(epoch, 0)))
            with Counter() as counter:
                batch = pipeline.batch(parcel)
            assert all(tensor.is_meta for tensor in tree_leaves(vars(batch)) if isinstance(tensor, torch.Tensor))
            most = {name: max(found, most.get(name, 0)) for name, found in counter.counts.items() if epoch}
    return most
