"""What a checkpoint remembers of the data that its model was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from datamodules.errors import DataError
from datamodules.samples.holding_out.training_record import TrainingRecord

KEY = "memory"
VERSION = 2
DIGEST = "digest of their names and labels"
BY_SPLIT = ("transform", "add_transform")


@dataclass(frozen=True)
class Memory:
    """One from the first release has only `classes`, and one of version 1 has no `record`.

    Attributes:
        target: As `Catalog.target`.
        values: The names of the numbers that were regressed.
        settings: Those that were not at their defaults, as plain values.
        unstored: The dotted names of those that `settings` only describes.
        preprocessing: All that decides the evaluation inputs, by dotted name, with defaults filled in.
        record: Which samples were trained on, and which were held out.
        codes: What the data's own files call the classes: the values of masks, or the ids of categories.
        digest: Without a record, that of the training split, as the state's position has it.
    """

    classes: list[str]
    target: str | None = None
    values: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    unstored: list[str] = field(default_factory=list)
    preprocessing: dict[str, Any] = field(default_factory=dict)
    record: TrainingRecord | None = None
    codes: dict[Any, Any] | None = None
    digest: str | None = None

    def as_state(self) -> dict[str, Any]:
        rest = {name: value for name, value in vars(self).items() if name not in ("classes", "digest")}
        rest["record"] = self.record and dict(vars(self.record))
        return {"classes": self.classes, KEY: {"version": VERSION} | rest}

    @staticmethod
    def of(state: Mapping[str, Any]) -> "Memory":
        entry = dict(state.get(KEY) or {"version": VERSION})
        if (version := entry.pop("version", None)) not in (1, VERSION):
            raise DataError(f"The checkpoint's settings have format version {version!r}. Upgrade datamodules.")
        if record := entry.pop("record", None):
            return Memory(list(state["classes"]), **entry, record=TrainingRecord(**record))
        return Memory(list(state["classes"]), **entry, digest=state.get("identity", {}).get(DIGEST))

    def changed(self, now: Mapping[str, Any], split: str) -> dict[str, tuple[Any, Any]]:
        """Each part of the preprocessing that differs, as it was and as it is."""
        role = {"train": "val", "val": "val", "predict": "predict"}.get(split, "test")
        pairs = {name: (was, now[name]) for name, was in self.preprocessing.items() if name in now}
        pairs |= {name: (pairs[name][0][role], pairs[name][1][role]) for name in BY_SPLIT if name in pairs}
        if not self.preprocessing.get("eval_views"):  # adding them is what test-time augmentation is
            pairs.pop("eval_views", None)
        return {name: (was, now) for name, (was, now) in pairs.items() if as_lists(was) != as_lists(now)}


def as_lists(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: as_lists(item) for key, item in plain.items()}
    return list(map(as_lists, plain)) if isinstance(plain, list | tuple) else plain
