"""Where training stands, and how that is saved and restored."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from datamodules.errors import DataError, warn
from datamodules.loading import lightning
from datamodules.loading.feeds import ResumableFeed
from datamodules.samplers.plan import Place

STATE_VERSION = 1


def check_version(state: Mapping[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise DataError(
            f"The saved state has format version {state.get('version')!r}, but this release reads version "
            f"{STATE_VERSION}. Upgrade datamodules."
        )


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [f"{name}: saved {was}, now {current.get(name)}" for name, was in saved.items() if was != current.get(name)]


class Cursor:
    """`settings` gives everything that the feed depends on, so that the feed is made again when that changes."""

    def __init__(self, make_feed: Callable[[], ResumableFeed], settings: Callable[[], object]) -> None:
        self._make_feed, self._settings = make_feed, settings
        self._feed: tuple[object, ResumableFeed] | None = None
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feed": None}

    def reset(self) -> None:
        self.epoch = self.step = 0
        self.begun = self.restored = False
        self._anchor: tuple[list[int], Place] | None = None

    @property
    def feed(self) -> ResumableFeed:
        settings = self._settings(), self._anchor
        if self._feed is None or self._feed[0] != settings:
            feed = self._make_feed()
            if self._anchor is not None:
                sizes, place = self._anchor
                feed.resume(place if sizes == feed.batch_sizes else feed.convert(place))
            self._feed = settings, feed
        return self._feed[1]

    @property
    def next_epoch(self) -> int:
        """The first epoch of which no batch has been handed out."""
        return self.epoch + (self.step > 0 if self.restored else self.begun)

    def begin_fit_epoch(self, trainer: Any) -> tuple[int, int]:
        total, current = lightning.batches_seen(trainer)
        if self.restored:
            pass
        elif total == 0:
            self.reset()
        elif self.begun:
            self.epoch, self.step = self.epoch + 1, 0
        else:  # from a checkpoint that holds no state of ours
            self.epoch, self.step = trainer.current_epoch, current % (self.feed.length or current + 1)
        self.begun, self.restored = True, False
        return 0 if trainer.overfit_batches else self.epoch, self.step

    def begin_epoch(self, epoch: int | None) -> tuple[int, int]:
        """Outside a Trainer. With None: the restored step, or the start of the first epoch not yet completed."""
        if not (self.restored and epoch in (None, self.epoch)):
            self.epoch, self.step = self.epoch if epoch is None else epoch, 0
        self.restored = False
        self.begun = True
        return self.epoch, self.step

    def end_epoch(self) -> None:
        self.epoch, self.step, self.begun = self.epoch + 1, 0, False

    def save(self, trainer: Any) -> dict[str, Any]:
        step: int | None
        epoch, step = self.epoch, self.step
        if trainer is not None and not self.restored:
            fresh = not self.begun or lightning.batches_seen(trainer) == (0, 0)
            epoch, step = (0, 0) if fresh else (epoch, lightning.batches_applied(trainer))
        place = self.feed.place(epoch + 1, 0) if step is None else self.feed.place(epoch, step)
        return {"place": asdict(place), "batch_sizes": list(self.feed.batch_sizes), "epoch_over": step is None}

    def restore(self, state: Mapping[str, Any], trainer: Any, *, restart: bool = False) -> None:
        """With `restart`, go back to the start of the saved epoch."""
        self.reset()
        place, feed = Place(**state["place"]), self.feed
        resized = state["batch_sizes"] != feed.batch_sizes
        if restart:
            place = feed.place(place.epoch, 0)
        elif resized:
            place = feed.convert(place)
        self._anchor, self._feed = (feed.batch_sizes, place), None
        self.epoch, self.step, self.restored = place.epoch, sum(place.steps), True
        if trainer is not None and not state["epoch_over"]:
            lightning.align_checkpoint(trainer, self.step, feed.length)
        elif trainer is not None:
            lightning.close_epoch(trainer, feed.length if resized or restart else None)
        if self.step == feed.length:  # too few samples are left for a batch of the new size
            self.epoch, self.step = self.epoch + 1, 0


def warn_if_resized(state: Mapping[str, Any], sizes: list[int]) -> None:
    if state["batch_sizes"] != sizes and any(state["place"]["positions"]):
        was, now = (", ".join(map(str, values)) for values in (state["batch_sizes"], sizes))
        warn(
            f"The global batch size was {was} and is now {now}. Training goes on from the same sample, but its batches "
            f"differ from an uninterrupted run's. Set global_batch_size={state['batch_sizes'][0]} to keep them."
        )
