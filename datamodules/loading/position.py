"""Where training stands, and how that is saved and restored."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from datamodules.errors import DataError, warn
from datamodules.lightning import Run
from datamodules.lightning.checkpoints import Point
from datamodules.loading.agreement import Sharer, agree_on_seed
from datamodules.loading.identity import differences, is_same_kind
from datamodules.samplers.feeds import ResumableFeed
from datamodules.samplers.plan import Place
from datamodules.seeds import derive

VERSION = 2
"""Of a saved position. Version 1 has the same layout."""
State = Mapping[str, Any]
Anchor = tuple[list[int], Place] | None
"""A restored place, which another batch size may not have led to, and the batch sizes that it is counted in."""


@dataclass
class Course:
    """What training goes through, for as long as `key` stays the same.

    Attributes:
        plan: Makes the feed for a seed.
        facts: Gives the state's version, and what a saved position depends on.
    """

    key: object
    seed: int
    plan: Callable[[int], ResumableFeed]
    facts: Callable[[], dict[str, Any]]
    _feeds: list[tuple[object, ResumableFeed]] = field(default_factory=list)

    def feed(self, anchor: Anchor = None, cycle: int = 0) -> ResumableFeed:
        """Each further `cycle` within one epoch has an order and augmentation of its own."""
        key = None if cycle else anchor, cycle
        if (feed := next((feed for made, feed in self._feeds if made == key), None)) is None:
            feed = self.plan(derive(self.seed, "cycle", cycle) if cycle else self.seed)
            if anchor is not None and not cycle:
                feed.resume(anchor[1] if anchor[0] == feed.batch_sizes else feed.convert(anchor[1]))
            self._feeds = [*self._feeds[-1:], (key, feed)]
        return feed


class Owner(Sharer, Protocol):
    """A DataModule, or a loader on its own."""

    @property
    def plain_cursor(self) -> "Cursor": ...

    def make_course(self) -> Course: ...

    def accept_state(self, state: State) -> bool:
        """Take over what a saved state says of the data. True if its epoch has to begin afresh."""


@dataclass
class Cursor:
    """The position in a plain loop. `restored` holds until a pass has gone on from it."""

    epoch: int = 0
    step: int = 0
    begun: bool = False
    restored: bool = False
    anchor: Anchor = None

    @property
    def next_epoch(self) -> int:
        """The first epoch of which no batch has been handed out."""
        return self.epoch + (self.step > 0 if self.restored else self.begun)

    def begin(self, epoch: int | None) -> tuple[int, int]:
        """With None: the restored step, or the start of the first epoch that is not complete."""
        if not (self.restored and epoch in (None, self.epoch)):
            self.epoch, self.step = self.epoch if epoch is None else epoch, 0
        self.restored, self.begun = False, True
        return self.epoch, self.step

    def end(self) -> None:
        self.epoch, self.step, self.begun = self.epoch + 1, 0, False

    def state(self, owner: Owner) -> dict[str, Any]:
        return _state(owner.make_course(), self.anchor, self.epoch, self.step)

    def restore(self, owner: Owner, state: State) -> None:
        agree_on_seed(owner, "train")  # the state is often rank 0's
        self.anchor, length = _restored(owner, state)
        self.epoch, self.step, self.begun, self.restored = self.anchor[1].epoch, sum(self.anchor[1].steps), False, True
        if self.step == length:  # too few samples are left for a batch of the new size
            self.end()


@dataclass
class FitCursor:
    """Turns a Trainer's point into an epoch, a cycle and a step. A loader that is shorter than the epoch has cycles.

    Attributes:
        ahead: The epochs that lay before the Trainer's first, in a state that the user loaded or by a `set_epoch`.
        starts: In the Trainer's epoch `counted`, the batch at which each cycle starts.
        course: That of the running pass, which later changes to the settings do not reach.
    """

    anchor: Anchor = None
    ahead: int = 0
    counted: int = 0
    starts: dict[int, int] = field(default_factory=lambda: {0: 0})
    has_run_out: bool = False
    course: Course | None = None

    def locate(self, epoch: int, done: int, length: int | None) -> tuple[int, int]:
        starts = self.starts if epoch == self.counted else {0: 0}
        cycle = max((cycle for cycle, first in starts.items() if first <= done), default=min(starts))
        more, step = divmod(max(done - starts[cycle], 0), length or done + abs(starts[cycle]) + 1)
        return cycle + more, step

    def begin(self, epoch: int, done: int, course: Course) -> tuple[int, int]:
        if epoch != self.counted:
            self.counted, self.starts, self.has_run_out = epoch, {0: 0}, False
        elif not done and self.starts.get(1, 0) > 1:  # a wrapper's thread ran through a pass that was never used
            self.starts, self.has_run_out = {0: self.starts.get(0, 0)}, False
        self.course = course
        # The Trainer's count lags by one where it fetches ahead.
        return self.locate(epoch, max(done, *self.starts.values()), course.feed(self.anchor).length)

    def ran_out(self, cycle: int, length: int) -> None:
        known = max(self.starts)
        self.starts[cycle + 1], self.has_run_out = self.starts[known] + (cycle + 1 - known) * length, True

    def state_at(self, owner: Owner, point: Point) -> dict[str, Any]:
        epoch, done = point
        course = self.course if done and self.course else owner.make_course()
        if done is None:
            return _state(course, self.anchor, epoch + self.ahead + 1, 0) | {"epoch_over": True}
        cycle, step = self.locate(epoch, done, course.feed(self.anchor).length)
        return _state(course, self.anchor, epoch + self.ahead, step) | ({"cycle": cycle} if cycle else {})


def fit_cursor(run: Run, owner: Owner) -> FitCursor:
    """The cursor for what a Trainer trains on. The first call takes over its part of the checkpoint."""
    if owner in run.cursors:
        return run.cursors[owner]
    cursor, plain = run.former.get(owner) or FitCursor(), owner.plain_cursor
    if state := _claim(run, owner):
        cursor.anchor, length = _restored(owner, state)
        (epoch, done), place, cycle = state["point"], cursor.anchor[1], state.get("cycle", 0)
        cursor.ahead = place.epoch - epoch - (done is None)
        if done is not None and run.resumed is not None:
            if not cycle and not run.saved and not run.cursors:
                run.move_to(sum(place.steps), length)
            cursor.counted, cursor.starts = epoch, {cycle: (run.resumed[1] or 0) - sum(place.steps)}
    elif plain.restored and run.is_fresh:
        cursor = FitCursor(plain.anchor, plain.epoch, starts={0: -plain.step})
    plain.restored = False
    run.cursors[owner] = cursor
    return cursor


def _claim(run: Run, owner: Owner) -> State | None:
    """The saved state that is most like this owner's, of those that are of its kind."""
    identity = owner.make_course().facts()["identity"] if run.saved else {}
    alike = [state for state in run.saved if is_same_kind(state["identity"], identity)]
    state = min(alike, key=lambda state: len(differences(state["identity"], identity)), default=None)
    run.saved = [other for other in run.saved if other is not state]
    return state


def check_version(state: State) -> None:
    if state.get("version") not in range(1, VERSION + 1):
        raise DataError(
            f"The saved state has format version {state.get('version')!r}, but this release reads versions up to "
            f"{VERSION}. Upgrade datamodules."
        )


def _state(course: Course, anchor: Anchor, epoch: int, step: int) -> dict[str, Any]:
    feed = course.feed(anchor)
    position = {"place": asdict(feed.place(epoch, step)), "batch_sizes": list(feed.batch_sizes), "epoch_over": False}
    return course.facts() | position


def _restored(owner: Owner, state: State) -> tuple[tuple[list[int], Place], int | None]:
    """The anchor for a saved state, and the length of an epoch."""
    check_version(state)
    restart, place = owner.accept_state(state), Place(**state["place"])
    feed = owner.make_course().feed()
    if restart:
        place = feed.place(place.epoch, 0)
    elif state["batch_sizes"] != feed.batch_sizes:
        was, now = (", ".join(map(str, sizes)) for sizes in (state["batch_sizes"], feed.batch_sizes))
        if any(place.positions):
            warn(
                f"The global batch size was {was} and is now {now}. Training goes on from the same sample, but its "
                "batches differ from an uninterrupted run's. "
                f"Set global_batch_size={state['batch_sizes'][0]} to keep them."
            )
        place = feed.convert(place)
    return (feed.batch_sizes, place), feed.length
