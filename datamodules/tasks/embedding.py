"""Runs a model over a split, for its embeddings."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import collectives
from datamodules.batch import Batch
from datamodules.errors import DataError, SettingError
from datamodules.metrics.ranking import Distractors
from datamodules.metrics.retrieval import answers, in_file_order
from datamodules.samplers.feeds import EvaluationFeed
from datamodules.samplers.nesting import gives_whole_batches
from datamodules.samplers.plan import Shape
from datamodules.search.embeddings import as_embeddings
from datamodules.world import World

_POOLS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
COMBINES = (*_POOLS, "gem", "concat")
_PART_ROWS = 4096
Model = Callable[[Tensor], Tensor]


def combined(outputs: list[Any], combine: str, power: float, *, normalize: bool) -> Tensor:
    """One row for each image, from the model's output for each view."""
    if not all(isinstance(output, Tensor) and output.ndim > 1 for output in outputs):
        found = list(outputs[0].shape) if isinstance(outputs[0], Tensor) else f"a {type(outputs[0]).__name__}"
        raise SettingError(f"The model returned {found}. Give a model or function that returns a [B, D] tensor.")
    views = [output.flatten(1).to(torch.promote_types(output.dtype, torch.float32)) for output in outputs]
    views = [F.normalize(view) for view in views] if normalize else views
    if combine == "concat":
        rows = torch.cat(views, dim=1)
    elif len({view.shape for view in views}) > 1:
        raise SettingError(
            f"The views give embeddings of {[view.shape[1] for view in views]} values, which combine={combine!r} "
            "cannot join. Pool the model's feature map, or set combine='concat'."
        )
    elif combine == "gem":  # with signs kept, it also suits features that no ReLU has made positive
        stacked = torch.stack(views)
        scale = stacked.abs().amax(0).clamp(min=1e-12)  # or a high power would leave float32's range
        mean = (stacked.sign() * (stacked / scale).abs() ** power).mean(0)
        rows = mean.sign() * mean.abs().clamp(min=1e-30) ** (1 / power) * scale
    else:
        rows = _POOLS[combine](torch.stack(views), 0)
    return F.normalize(rows) if normalize else rows


def sharing_world(dm: Any) -> World:
    """The ranks that divide an evaluation split between them."""
    return World() if gives_whole_batches(dm.sampler) else dm.planner.find_world()


def gathered(dm: Any, model: Model, split: str) -> Tensor:
    """Every rank gets all rows. Those of files that could not be read are NaN."""
    return in_file_order(itertools.starmap(answers, _embedded(dm, model, split)), sharing_world(dm))[1]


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

    total = functools.partial(collectives.total, world=sharing_world(dm))
    return Distractors(held_parts(), len(dm.paths("distractors")), total)


def stored(given: Iterable[Any], expected: int | None) -> Distractors:
    """The distractors' embeddings, whole or in parts."""

    def counted_parts() -> Iterator[Tensor]:
        count = 0
        for each in [given] if hasattr(given, "shape") else given:
            yield (rows := as_embeddings(each, "distractor"))
            count += len(rows)
        if count != expected and (expected is not None or not count):
            wanted = "some" if expected is None else f"one for each of the {expected:,} in dm.paths('distractors')"
            raise DataError(
                f"`distractors` gave {count:,} embeddings. Give {wanted}; a generator can be used only once."
            )

    return Distractors(counted_parts())


def gathered_texts(dm: Any, model: Any, encode: Callable[[list[str], Any], Tensor], split: str) -> Tensor:
    """Every rank gets a row for each of the split's captions. `encode` runs `model` on some, given its device."""
    texts, world, feed = dm.captions(split), sharing_world(dm), dm.planner.make_whole_feed(split)
    works = EvaluationFeed(range(len(texts)), feed.own_size, Shape((1, 1)), 0, world, full=False).works(0, 0)
    with _evaluating(dm, model) as (weight, running):
        steps = []
        for work in works:
            with running():  # a sharded model needs every rank at every step
                rows = encode([texts[row] for row in work.rows] or [""], None if weight is None else weight.device)
            steps.append((torch.tensor(work.rows, dtype=torch.int64), rows[: len(work.rows)]))
    return in_file_order(steps, world)[1]


def _embedded(dm: Any, model: Model, split: str) -> Iterator[tuple[Tensor, Batch]]:
    """This rank's batches, with their embeddings."""
    with _evaluating(dm, model) as (weight, running), contextlib.closing(dm.evaluation_loader(split)) as loader:

        def forward(view: Tensor) -> Tensor:
            return model(view if weight is None or not view.is_floating_point() else view.to(weight.dtype))

        for batch in loader:
            if not isinstance(batch, Batch):
                raise SettingError("`collate` hides which file each row is, so it cannot be embedded. Unset it.")
            batch = batch if weight is None else batch.to(weight.device)
            with running():
                embeddings = dm.embed(forward, batch).float()
            yield embeddings.to(batch.indices.device), batch


@contextlib.contextmanager
def _evaluating(dm: Any, model: Any) -> Iterator[tuple[Tensor | None, Callable[[], Any]]]:
    """In evaluation mode. It gives one of the model's weights, and the context for each call of it."""
    owner = getattr(model, "__self__", model)  # for a method, such as encode_image
    owner = owner if isinstance(owner, nn.Module) else nn.Module()
    modules, tensors = list(owner.modules()), itertools.chain(owner.parameters(), owner.buffers())
    weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    precision = run.trainer.precision_plugin.forward_context if (run := dm.planner.run) else contextlib.nullcontext

    @contextlib.contextmanager
    def running() -> Iterator[None]:
        with torch.no_grad(), precision():
            yield

    modes = [module.training for module in modules]
    try:
        owner.eval()
        with dm.checkpoint_memory.serving(owner, embeds=True):
            yield weight, running
    finally:
        for module, mode in zip(modules, modes):
            module.training = mode
