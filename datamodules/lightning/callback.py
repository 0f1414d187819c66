"""The callback that follows a Trainer. Lightning adds it to each, as a loader has no other way to find its Trainer.

A Trainer's own counters say where training stands, so looking at batches cannot move it. A callback corrects them in a
checkpoint that is being loaded, and adds what they do not say to one that is being saved.
"""

import importlib
import threading
from typing import Any

from torch.utils.data import BatchSampler
from torch.utils.weak import WeakIdKeyDictionary

from datamodules.errors import DataError
from datamodules.lightning.checkpoints import KEY, VERSION, Point, align, as_counted, first_format
from datamodules.lightning.logged_means import LoggedMeans
from datamodules.lightning.namespaces import Callback, LightningDataModule
from datamodules.lightning.sums import count_once
from datamodules.lightning.trained_models import note_training, trained_with
from datamodules.settings import is_settings
from datamodules.world import is_distributed

_begun: list["Run"] = []


def _running() -> list["Run"]:
    """A tuner that fails may not give the callbacks back, so that none hears of the end."""
    _begun[:] = [run for run in _begun if run.trainer.state.status == "running"]
    return _begun


def following(trainer: Any) -> "Run | None":
    return next((run for run in _running() if run.trainer is trainer), None)


def _follow(trainer: Any) -> None:
    """Put the Trainer's callback before all others. A list of callbacks that is used again brings other Trainers'."""
    ours = [each for each in trainer.callbacks if isinstance(each, Run)]
    run = following(trainer) or next((each for each in ours if each.trainer in (trainer, None)), None) or Run()
    trainer.callbacks = [run, *(each for each in trainer.callbacks if not isinstance(each, Run))]
    if run not in _begun:
        run.begin(trainer)


def current(owner: Any) -> "Run | None":
    """The running Trainer that has this DataModule or loader, or that is asking it for batches right now."""
    own: Any = getattr(owner, "trainer", None)
    # A DataModule is set up before the callbacks are, and the model is torn down after them.
    is_running = own is not None and own.state.status == "running"
    if is_running and not following(own) and own.lightning_module._current_fx_name != "teardown":
        _follow(own)
    for run in reversed(_running()):
        if own is run.trainer or owner in run.cursors or (run.thread == threading.get_ident() and run.asking):
            return run
    return None


def asker(owner: Any) -> "Run | None":
    """The Trainer that is itself asking this DataModule or loader for batches."""
    run = current(owner)
    return run if run is not None and run.asking else None


def is_loading() -> bool:
    """Whether a Trainer is handing out the parts of a checkpoint."""
    return any(run.trainer._checkpoint_connector._loaded_checkpoint for run in _running())


def is_fitting() -> bool:
    return any(run.trainer.state.fn == "fit" for run in _running()[-1:])


class Run(Callback):
    """Follows one Trainer.

    Attributes:
        cursors: For each DataModule or loader that it trains on, what turns a point into that one's own position.
        saved: The positions in the checkpoint that none of them has claimed yet.
        resumed: The checkpoint's point, until training has moved on from it.
        agreed: For each DataModule or loader, the splits that the ranks have compared.
        has_whole_batches: Whether the pass gives every rank the same batches.
        trained: The state of the DataModule that the model's weights came from, where that is known.
    """

    def __init__(self) -> None:
        self.trainer: Any = None
        self.thread = self._shift = 0
        self.cursors, self.former = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.saved: list[dict[str, Any]] = []
        self.resumed: Point | None = None
        self.trained: dict[str, Any] | None = None
        self._lengths: Any = WeakIdKeyDictionary()
        self.agreed = WeakIdKeyDictionary()
        self._saved_steps: set[int] = set()
        self._has_begun = self.has_whole_batches = False
        self.means = LoggedMeans()

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, ()

    def begin(self, trainer: Any) -> None:
        fits = trainer.state.fn == "fit"
        self.trainer, self.thread, self._saved_steps, self._has_begun = trainer, threading.get_ident(), set(), False
        if fits:
            self.former, self.cursors, self.saved, self.resumed = self.cursors, WeakIdKeyDictionary(), [], None
        self.means, self.trained = LoggedMeans(), None if fits else trained_with(trainer.lightning_module)
        self.agreed.clear()
        _begun.append(self)

    # What the Trainer is doing

    @property
    def asking(self) -> bool:
        """Whether a loader is being asked by the Trainer itself, and not by a user's hook that it is running."""
        loop = self.trainer._active_loop
        if loop is None or loop._combined_loader is None:
            return False
        hook, fetcher = self.trainer.lightning_module._current_fx_name, loop._data_fetcher
        # A wrapper that fetches in a thread, as XLA's does, asks whichever hook is running.
        if hook is None or self.tuning or threading.get_ident() != self.thread:
            return True
        setting_up = fetcher is None or (fetcher.length is None and not fetcher.fetched)
        return setting_up or (hook.endswith("_step") and type(fetcher).__name__ == "_DataLoaderIterDataFetcher")

    @property
    def shards_samplers(self) -> bool:
        return self.trainer._accelerator_connector.use_distributed_sampler

    @property
    def tuning(self) -> bool:
        """A tuner runs the loop from inside a hook, with the callbacks taken away."""
        return self not in self.trainer.callbacks

    @property
    def scaling(self) -> bool:
        """Whether the batch-size tuner is at work. The learning-rate tuner keeps a callback of its own."""
        return not self.trainer.callbacks

    @property
    def trial_failed(self) -> bool:
        """Whether the batch-size tuner is at work, and has not just finished a trial."""
        fitting, loop = self.trainer.state.fn == "fit", self.trainer._active_loop
        if not self.scaling or loop is None:
            return False
        done = (self.trainer.fit_loop.epoch_progress if fitting else loop.batch_progress).current
        return not 0 < done.ready == done.completed

    def recorded_length(self, loader: object, length: int | None) -> int | None:
        """The length that the Trainer counts on. It asks a loader once, until it makes its loaders anew."""
        return self._lengths.setdefault(self.trainer._active_loop._combined_loader, {}).setdefault(id(loader), length)

    def index_record(self, batch_size: int) -> Any:
        """The kind of batch sampler in which Lightning's prediction writers look for each batch's indices."""
        package = type(self.trainer.predict_loop).__module__.partition(".loops")[0]
        kind = importlib.import_module(f"{package}.overrides.distributed")._IndexBatchSamplerWrapper
        return iter(kind(BatchSampler([], batch_size, False)))

    # Where training stands

    @property
    def _batches(self) -> Any:
        return self.trainer.fit_loop.epoch_loop.batch_progress

    @property
    def _epochs(self) -> Any:
        return self.trainer.fit_loop.epoch_progress.total

    @property
    def is_fresh(self) -> bool:
        return self.resumed is None and not self._batches.total.ready

    @property
    def point(self) -> Point:
        """Where a pass that begins now has to begin."""
        epoch = self.trainer.fit_loop.epoch_progress.current.processed
        if self.resumed is not None and epoch <= self.resumed[0]:
            return self.resumed
        if self._epochs.started <= self._epochs.processed:
            return epoch, 0
        return epoch, None if self._is_over else self._batches.current.processed

    @property
    def next_epoch(self) -> int:
        """The first epoch of which no batch has been handed out."""
        epoch, done = self.point
        return epoch + (done != 0 or (self._epochs.started > epoch and self._batches.current.ready > 0))

    @property
    def applied(self) -> Point:
        """The point up to which gradients have reached the weights."""
        done = self._batches.current.processed
        if self.resumed is not None or not self._batches.current.ready:
            return self.point
        return self._epochs.started - 1, None if self._is_over else done - done % self.trainer.accumulate_grad_batches

    @property
    def _is_over(self) -> bool:
        return self._batches.is_last_batch and self._batches.current.processed == self._batches.current.ready

    def move_to(self, done: int, length: int | None) -> None:
        """Let the resumed epoch go on from another batch, as it does with another batch size."""
        if self.resumed is not None and self.resumed[1] is not None and not self._has_begun:
            self._shift += done - self.resumed[1]
            self.resumed = self.resumed[0], None if done == length else done

    # Lightning's hooks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _follow(trainer)
        # Loggers would take our objects apart, and either fail or write out credentials.
        logged = getattr(pl_module, "_hparams_initial", {})
        for name, value in dict(logged).items():
            if isinstance(value, LightningDataModule) or is_settings(value):
                logged[name] = repr(value)

    def teardown(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self.trainer is trainer:
            _begun[:] = [run for run in _begun if run is not self]
            self.means.end_pass(training=False)
            note_training(pl_module, self.trained)  # anew, as DDP writes to the weights even to evaluate

    on_exception = teardown

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        shift, self._shift, self._has_begun = self._shift, 0, True
        done, old = self._batches.current, not hasattr(trainer.fit_loop, "update_restart_stage")
        # Before 2.5, Lightning goes back over the step in whose last hook the checkpoint was saved.
        if self.resumed is not None and self.cursors and done.completed < done.processed and old:
            self._batches.increment_completed()
            trainer.fit_loop.epoch_loop._batches_that_stepped += 1  # the `step` that loggers get
        if shift and self.resumed is not None:
            for counters in (self._batches.current, self._batches.total):
                vars(counters).update({name: count + shift for name, count in vars(counters).items()})
            self._batches.is_last_batch = self.resumed[1] is None

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, *_: Any, **__: Any
    ) -> None:
        self.means.begin_step(trainer._results, batch, batch_idx, training=False)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self.means.end_step(trainer._results)
        if self._lengths and trainer.world_size > 1:
            self.means.keep_fractions(trainer._results)
        if self.has_whole_batches and trainer.world_size > 1 and is_distributed():
            count_once(self)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.means.end_pass(training=trainer.training)
        if self._lengths:
            trainer.strategy.barrier()  # by which every rank has told of its bad files

    on_test_batch_start = on_validation_batch_start
    on_train_batch_end = on_test_batch_end = on_validation_batch_end
    on_train_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.resumed = None
        self.means.begin_step(trainer._results, batch, batch_idx, training=True)
        for epochs in (trainer.fit_loop.epoch_progress.current, self._epochs) if self.cursors else ():
            epochs.ready = epochs.started = epochs.processed + 1  # Lightning miscounts after some resumes

    def _only_owner(self) -> Any:
        """The planner of the DataModule that is trained on, even if the Trainer was given only its loader."""
        owners = [owner for owner in self.cursors if hasattr(owner, "dm")]
        return owners[0] if len(owners) == 1 else None

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if (owner := self._only_owner()) is not None:
            self.trained = owner.dm.checkpoint_memory.make().as_state()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_steps.add(checkpoint["global_step"])
        dm = trainer.datamodule
        if self.trainer is not trainer or (not self.cursors and not isinstance(dm, LightningDataModule)):
            return
        point = self.applied
        states = {id(owner): cursor.state_at(owner, point) for owner, cursor in self.cursors.items()}
        checkpoint[KEY] = {"version": VERSION, "point": list(point), "states": [*states.values(), *self.saved]}
        if own := states.get(id(getattr(dm, "planner", None))):
            checkpoint[type(dm).__qualname__] |= own | {"classes": dm.classes}  # the position has no "background"
        elif (owner := self._only_owner()) is not None:
            checkpoint.setdefault(
                type(owner.dm).__qualname__, states[id(owner)] | owner.dm.checkpoint_memory.make().as_state()
            )
        for name, value in dict(settings := checkpoint.get(pl_module.CHECKPOINT_HYPER_PARAMS_KEY) or {}).items():
            if isinstance(value, LightningDataModule):
                settings[name] = value.checkpoint_memory.without_credentials()  # type: ignore[attr-defined]

    def _discard_positions(self) -> None:
        """Anyone may ask for the number of steps before the checkpoint is read: FSDP reads it after the optimiser is
        made. The Trainer then holds a loader, its length and perhaps its first batch, all from the start of training.
        """
        if self.cursors:
            self.trainer.fit_loop.teardown()
            self.trainer.fit_loop._combined_loader = None
        self.cursors.clear()
        self.former.clear()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        # A tuner only puts back what it has saved.
        if not loop or trainer.state.fn != "fit" or checkpoint["global_step"] in self._saved_steps:
            return
        entry = checkpoint.get(KEY) or first_format(checkpoint, loop, type(trainer.datamodule).__qualname__)
        self._discard_positions()
        if entry is None:  # it may not be ours at all, so it is left as it is
            self.resumed = as_counted(loop)
        elif entry["version"] != VERSION:
            raise DataError(f"The checkpoint has format version {entry['version']!r}. Upgrade datamodules.")
        else:
            self.saved = [state | {"point": entry["point"]} for state in entry["states"]]
            if not any(loop["state_dict"].get("combined_loader", ())):  # or a wrapper such as XLA's must have a state
                loop["state_dict"].pop("combined_loader", None)
            self.resumed = align(loop, *entry["point"])
