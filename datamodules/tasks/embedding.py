"""Runs a model over a retrieval split."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import trainer
from datamodules.batch import Batch
from datamodules.errors import DataError, SettingError, warn
from datamodules.metrics.predictions import Predictions
from datamodules.metrics.ranking import Distractors
from datamodules.samplers.nesting import gives_whole_batches
from datamodules.search.embeddings import as_embeddings, parts
from datamodules.world import is_distributed

_POOLS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
COMBINES = (*_POOLS, "gem", "concat")
_PART_ROWS = 4096
Model = Callable[[Tensor], Tensor]


def combined(outputs: list[Any], combine: str, power: float, *, normalize: bool) -> Tensor:
    """One row for each image, from the model's output for each view."""
    if not all(isinstance(output, Tensor) and output.ndim > 1 for output in outputs):
        found = list(outputs[0].shape) if isinstance(outputs[0], Tensor) else f"a {type(outputs[0]).__name__}"
        raise SettingError(f"The model returned {found}. Give a model or function that returns a [B, D] tensor.")
    views = [F.normalize(output.flatten(1).float()) if normalize else output.flatten(1) for output in outputs]
    if combine == "concat":
        rows = torch.cat(views, dim=1)
    elif len({view.shape for view in views}) > 1:
        raise SettingError(
            f"The views give embeddings of {[view.shape[1] for view in views]} values, which combine={combine!r} "
            "cannot join. Pool the model's feature map, or set combine='concat'."
        )
    elif combine == "gem":  # with signs kept, it also suits features that no ReLU has made positive
        stacked = torch.stack(views).float()
        scale = stacked.abs().amax(0).clamp(min=1e-12)  # or a high power would leave float32's range
        mean = (stacked.sign() * (stacked / scale).abs() ** power).mean(0)
        rows = mean.sign() * mean.abs().clamp(min=1e-30) ** (1 / power) * scale
    else:
        rows = _POOLS[combine](torch.stack(views), 0)
    return F.normalize(rows) if normalize else rows


def gathered(dm: Any, model: Model, split: str) -> Tensor:
    """Every rank gets all rows. Those of files that could not be read are NaN."""
    kept = Predictions()
    for embeddings, batch in _embedded(dm, model, split):
        kept.to(embeddings.device).update(embeddings, batch)
    indices, embeddings = kept.compute()
    if len(indices) == (count := len(dm.paths(split))):
        return embeddings
    return embeddings.new_full((count, embeddings.shape[1]), torch.nan).index_copy_(0, indices, embeddings)


def streamed(dm: Any, model: Model) -> Distractors:
    """Each rank embeds its share of the distractors, and holds only a few thousand at a time."""

    def held_parts() -> Iterator[Tensor]:
        held, rows = [], 0
        for embeddings, batch in _embedded(dm, model, "distractors"):
            held.append(embeddings[batch.valid])
            if (rows := rows + len(embeddings)) >= _PART_ROWS:
                yield torch.cat(held)
                held, rows = [], 0
        if held:
            yield torch.cat(held)

    def total(counts: Tensor) -> Tensor:
        shares = 1 if gives_whole_batches(dm.sampler) else dm.find_world().devices
        if shares == 1 or not is_distributed():
            return counts
        counts = counts.cuda() if dist.get_backend() == "nccl" and not counts.is_cuda else counts
        dist.all_reduce(counts)
        return counts // (dist.get_world_size() // shares)  # tensor-parallel ranks have the same share

    return Distractors(held_parts(), total)


def stored(given: Iterable[Any], expected: int | None) -> Distractors:
    """The distractors' embeddings, whole or in parts. Rows of NaN are those of unreadable files."""

    def readable_parts() -> Iterator[Tensor]:
        count = unread = 0
        for each in [given] if hasattr(given, "shape") else given:
            rows = as_embeddings(each, "distractor")
            count += len(rows)
            for part in map(rows.__getitem__, parts(rows)):
                if part[:, 0].isnan().any():
                    unread += int((blank := part.isnan().all(1)).sum())
                    part = part[~blank]
                yield part
        if count != expected and (expected is not None or not count):
            wanted = "some" if expected is None else f"one for each of the {expected:,} in dm.paths('distractors')"
            raise DataError(
                f"`distractors` gave {count:,} embeddings. Give {wanted}; a generator can be used only once."
            )
        if unread:
            text = f"{unread:,} of the {count:,} distractor embeddings are NaN, as those of unreadable files are."
            if unread == count:
                raise DataError(f"{text} Check the model's outputs.")
            warn(f"{text} The scores leave them out.")

    return Distractors(readable_parts())


def _embedded(dm: Any, model: Model, split: str) -> Iterator[tuple[Tensor, Batch]]:
    """This rank's batches, in evaluation mode, on the model's device and at a running Trainer's precision."""
    owner = getattr(model, "__self__", model)  # for a method, such as encode_image
    owner = owner if isinstance(owner, nn.Module) else nn.Module()
    modules, tensors = list(owner.modules()), itertools.chain(owner.parameters(), owner.buffers())
    weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    precision = run.trainer.precision_plugin.forward_context if (run := trainer.current(dm)) else contextlib.nullcontext

    def forward(view: Tensor) -> Tensor:
        return model(view if weight is None or not view.is_floating_point() else view.to(weight.dtype))

    modes = [module.training for module in modules]
    try:
        owner.eval()
        with contextlib.closing(dm.evaluation_loader(split)) as loader:
            for batch in loader:
                if not isinstance(batch, Batch):
                    raise SettingError("`collate` hides which file each row is, so it cannot be embedded. Unset it.")
                batch = batch if weight is None else batch.to(weight.device)
                with torch.no_grad(), precision():
                    embeddings = dm.embed(forward, batch).float()
                yield embeddings.to(batch.indices.device), batch
    finally:
        for module, mode in zip(modules, modes):
            module.training = mode
