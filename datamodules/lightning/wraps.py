"""Every change to Lightning, torchmetrics and PyTorch, each where it has no hook.

`tests/lightning/test_wraps.py` fails if one no longer fits.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed
from torch import Tensor
from torch.optim import swa_utils
from torch.utils._pytree import tree_leaves, tree_map
from torchmetrics import Metric, MetricCollection

from datamodules.batch import Batch
from datamodules.lightning.callback import following
from datamodules.lightning.checkpoints import data_state
from datamodules.lightning.fabric import SelfSharding, note_launch
from datamodules.lightning.namespaces import NAMESPACES
from datamodules.lightning.padding import unless_empty, without_padding
from datamodules.lightning.trained_models import note_training, trained_with

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def _noting_model(load: Callable[..., Any]) -> Callable[..., Any]:
    """`Model.load_from_checkpoint` calls no hook but the model's own."""

    @functools.wraps(load)
    def noting(kind: type, checkpoint: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loaded := load(kind, checkpoint, *args, **kwargs), torch.nn.Module):
            note_training(loaded, data_state(checkpoint))
        return loaded

    return noting


def _noting_weights(restore_model: Callable[..., None]) -> Callable[..., None]:
    """Callbacks are not shown a checkpoint of weights alone, and in older versions none but one to fit from."""

    @functools.wraps(restore_model)
    def noting(connector: Any) -> None:
        restore_model(connector)
        if (run := following(connector.trainer)) and connector._loaded_checkpoint and run.trainer.state.fn != "fit":
            run.trained = data_state(connector._loaded_checkpoint)

    return noting


def _telling_ranks(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Spawned ranks get a copy of the model, which does not say what it was trained on."""

    @functools.wraps(launch)
    def telling(launcher: Any, function: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if (model := trainer and trainer.lightning_module) is not None:
            function = functools.partial(_in_rank, model, trained_with(model), function)
        return launch(launcher, function, *args, trainer=trainer, **kwargs)

    return telling


def _in_rank(model: Any, state: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    note_training(model, state)
    return function(*args, **kwargs)


def _noting_launch(method: Callable[..., Any]) -> Callable[..., Any]:
    """Fabric tells nobody how it divides the batches, and calls no callback by itself."""

    @functools.wraps(method)
    def noting(fabric: Any, *args: Any, **kwargs: Any) -> Any:
        note_launch(fabric)
        return method(fabric, *args, **kwargs)

    return noting


def _accepting_ours(setup: Callable[..., Any]) -> Callable[..., Any]:
    """Fabric would refuse our loaders, or else shard them again and count their epochs from 0."""

    @functools.wraps(setup)
    def accepting(fabric: Any, *loaders: Any, **options: Any) -> Any:
        note_launch(fabric)
        if not any(isinstance(loader, SelfSharding) for loader in loaders):
            return setup(fabric, *loaders, **options)
        fabric._validate_launched()
        # XLA's wrapper moves the batches itself.
        moves = options.get("move_to_device", True) and fabric.device.type != "xla"
        made = []
        for loader in loaders:
            if isinstance(loader, SelfSharding):
                loader.join(
                    fabric.device if moves else None, fabric.broadcast, options.get("use_distributed_sampler", True)
                )
                made.append(fabric.strategy.process_dataloader(loader))
            else:
                made.append(setup(fabric, loader, **options))
        return made[0] if len(made) == 1 else made

    return accepting


def _sparing(cast: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a batch's labels, values, times and extras exact where it is cast to half precision.

    `cast` takes the data second, and gives a copy of each Batch in it.
    """

    @functools.wraps(cast)
    def spared(how: Any, data: Any) -> Any:
        result = cast(how, data)
        for before, after in zip(
            *([each for each in tree_leaves(x) if isinstance(each, Batch)] for x in (data, result))
        ):
            # Class probabilities lose nothing that matters, and some losses want them in the outputs' type.
            for name in vars(before).keys() - {"inputs", "unread", "originals", *["targets"] * before.soft}:
                setattr(after, name, tree_map(_wider, getattr(before, name), getattr(after, name)))
        return result

    return spared


def _wider(before: Any, after: Any) -> Any:
    return before if isinstance(before, Tensor) and after.element_size() < before.element_size() else after


def _wraps() -> Iterator[tuple[Any, str, Wrap]]:
    for lightning, fabric in NAMESPACES:
        yield importlib.import_module(f"{lightning.__name__}.core.saving"), "_load_state", _noting_model
        yield lightning.trainer.connectors.checkpoint_connector._CheckpointConnector, "restore_model", _noting_weights
        yield lightning.strategies.launchers._MultiProcessingLauncher, "launch", _telling_ranks
        yield fabric.Fabric, "_wrap_with_setup", _noting_launch
        yield fabric.Fabric, "setup_dataloaders", _accepting_ours
        for plugins in (lightning.plugins.precision, fabric.plugins.precision):
            for kind in (getattr(plugins, name) for name in plugins.__all__):
                if "convert_input" in vars(kind) and kind is not plugins.Precision:
                    yield kind, "convert_input", _sparing
    if torch.distributed.is_available():  # FSDP casts a step's arguments with this
        yield importlib.import_module("torch.distributed.utils"), "_apply_to_tensors", _sparing
    yield Metric, "_wrap_update", without_padding
    yield Metric, "forward", lambda forward: unless_empty(forward, lambda m: torch.tensor(torch.nan, device=m.device))
    yield MetricCollection, "update", lambda update: unless_empty(update, lambda _: None)


def install() -> None:
    for holder, name, wrap in _wraps():
        setattr(holder, name, wrap(getattr(holder, name)))
    # `update_bn` unpacks only lists and tuples, but DDP would rebuild a Batch that was one as a plain pair. So it is
    # one to that module alone. Wrapping the function would miss a program that has imported it by name already.
    vars(swa_utils)["isinstance"] = lambda value, kinds: isinstance(() if isinstance(value, Batch) else value, kinds)
