"""The base of all fields, and the sample that they work on."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from datamodules.augment.mixup import Mix
from datamodules.augment.mosaic import Piece
from datamodules.augment.recipe import Recipe
from datamodules.augment.views import View
from datamodules.decoding.media import Media
from datamodules.errors import DataError, MediaError, SettingError
from datamodules.fields.collate import collate
from datamodules.fields.seeding import seeded
from datamodules.samplers.plan import Shape
from datamodules.samples.datasets import Items
from datamodules.samples.request import Request
from datamodules.samples.table import Samples, Splits
from datamodules.settings import Size
from datamodules.storage.stores import Store

Source = tuple[Callable[[], Media], list[str], str]
"""How to open a sample, the files that hold it, and which part of them it is."""


@dataclass(slots=True)
class Sample:
    """One row of the table on its way into a batch.

    Attributes:
        media: A Media, or the input of a dataset that has prepared it already.
        item: The whole item, if the sample comes from a dataset.
        files: The bytes of its linked files, or for a tile the Region of each that a field's `source` opens.
        size: Of its first output, if that is an image.
        rows: How many rows of the batch it makes. Any further outputs are views of them.
        values: What each field has rendered.
        room: Its slot in the batch's memory, if that is taken already.
        original: In evaluation, its mask or objects as the file has them.
        piece: Its part of a mosaic, if it does not fill the output alone.
    """

    table: Samples
    row: int
    seed: int
    shape: Shape
    media: Any = None
    label: Any = None
    item: Any = None
    files: dict[str, Any] = field(default_factory=dict)
    views: list[View] = field(default_factory=list)
    size: Size | None = None
    rows: int = 1
    values: dict[str, list[Any]] = field(default_factory=dict)
    room: np.ndarray | None = None
    original: Any = None
    piece: Piece | None = None

    @property
    def path(self) -> str:
        return self.table.path(self.row) if self.table.stream is None else f"item {self.row} of the stream"

    def cell(self, column: str) -> Any:
        """What the table, or the dataset's item, holds for this sample. None if it has no such column."""
        if column in self.table.cells:
            return self.table.cells[column][self.row].as_py()
        store = self.table.store(self.row)
        return store.part(self.item, column) if isinstance(store, Items) else None

    def image_size(self) -> Size:
        if self.size is None:
            raise SettingError("`mixup` and `masking` need images, but the transform or dataset gave something else.")
        return self.size


class Share(NamedTuple):
    """How the loaded samples become one rank's batch: mix them, keep some, and make `rows` rows of each."""

    mixes: Sequence[Mix]
    keep: slice
    rows: int
    room: Any = None
    seeds: Sequence[int] = ()


class Field:
    """One thing that a sample has. Subclass it, override what differs, and name it in `DataModule.make_fields`.

    `load`, `follow`, `combine`, `mix`, `pad` and `stack` run in the workers. They may draw from `random`,
    `numpy.random`, `torch` or a generator that the field keeps: each is seeded for the sample, or in `pad` and `stack`
    for the batch.

    Args:
        column: The table's column, or the part of a dataset's item, that it reads.

    Attributes:
        is_file: Set it to True if `column` names a further file of each sample.
        recipe: From `bound` on, the pass's settings, such as its `training`, `classes`, `augment` and `mixup`.
    """

    column: str | None = None
    is_file = False
    recipe: Recipe

    def __init__(self, column: str | None = None) -> None:
        self.column = column

    def load(self, sample: Sample) -> Any:
        """The sample's value. By default that is `sample.cell(self.column)`; `sample.path` names it in errors."""
        value = sample.cell(self.column or "")
        if value is None and self.column not in sample.table.cells:
            raise DataError(f"{sample.path} has no {self.column!r}. Give a table or dataset that has that column.")
        return np.nan if value is None else value

    def follow(self, value: Any, view: View) -> Any:
        """The value as it is after the image was cropped, flipped and so on. Unchanged by default."""
        return value

    def mix(self, value: Any, other: Any, mix: Mix) -> Any:
        """Under `mixup`, the value for a row that is `mix.weight` its own sample and otherwise its partner.

        `mix.box` is CutMix's (top, left, height, width), or None for blending. By default a row keeps its own value,
        and a field that overrides `follow` refuses `mixup`.
        """
        return value

    def combine(self, values: list[Any]) -> Any:
        """Under `mosaic`, one value from what `follow` gave for each of the images, of which the row's own is first.

        Each view shows only its own part of the output. By default a row keeps its own value, and a field that
        overrides `follow` refuses `mosaic`.
        """
        return values[0]

    def pad(self, value: Any) -> Any:
        """The value for a padding row, given that of some sample. That same value by default."""
        return value

    def stack(self, values: list[Any]) -> Any:
        """The rows' values as one. Numbers and arrays of one shape become a tensor, and anything else a list."""
        return collate(values, numpy=True)

    # Few fields need the hooks below. `Mask` is the example.

    def ask(self, request: Request) -> Request:
        """What it needs of the data besides its column, as `replace(request, cells=(*request.cells, "site"))`."""
        return request

    def arrange(self, splits: Splits, request: Request, classes: list[str] | None) -> Splits:
        """Checks or changes `splits[split][set_name]`, the tables, once when the data is read.

        By default it refuses a split, other than "predict", that lacks `column`. `classes` are those that were given.
        """
        for split, sets in splits.items() if self.column else ():
            for table in sets.values():
                has = self.column in (*table.cells, *table.linked) or isinstance(table.stores[0], Items)
                if not has and split != "predict":
                    raise DataError(
                        f"{type(self).__name__} reads the column {self.column!r}, which the {split} split lacks. "
                        "Correct the name, or give a table that has it. What was read: "
                        + " ".join(note.text for note in table.notes)
                    )
        return splits

    def source(self, store: Store, key: str, table: Samples | None = None, row: int = 0) -> Source | None:
        """For tiles: how to open its file as pixels, so that only the tile is read. By default it is read whole."""
        return None

    def labelled(self, table: Samples) -> Samples:
        """For "targets": the table with the `labels` that samplers, folds and `class_counts` go by."""
        return table

    def for_table(self, table: Samples) -> "Field | None":
        """The field that serves this split, such as itself after a look at the table. None leaves it out."""
        return self

    def bound(self, recipe: Recipe) -> Self:
        """A copy for one pass, which has that `recipe`. Extend it to refuse settings that the field cannot follow."""
        if recipe.mixup is not None and self.follows and type(self).mix is Field.mix:
            raise SettingError(f"{type(self).__name__} follows the image but has no `mix`. Write one, or drop `mixup`.")
        if recipe.mosaic and self.follows and type(self).combine is Field.combine:
            raise SettingError(
                f"{type(self).__name__} follows the image but has no `combine`. Write one, or drop `mosaic`."
            )
        if self.follows and (opaque := _unfollowable(recipe)):
            raise SettingError(
                f"{type(self).__name__} follows the image, but cannot know where {opaque} moves it. Use `augment` "
                "without that, and `add_transform` for steps of your own that leave every pixel in its place."
            )
        other = copy.copy(self)
        other.recipe = recipe
        return other

    @property
    def follows(self) -> bool:
        """Whether it overrides `follow`, so that only `augment` may move the image's pixels."""
        return type(self).follow is not Field.follow

    def render(self, samples: list[Sample]) -> list[list[Any]]:
        """For each sample, a value for each view, or one for them all. By default it calls `load` and `follow`."""
        return [self._render_one(sample) for sample in samples]

    def _render_one(self, sample: Sample) -> list[Any]:
        try:
            value = self.load(sample)
        except KeyError:
            if not self.is_file or self.column in sample.files:
                raise
            raise DataError(
                f"{sample.path} has no {self.column!r} file. Let `load` do without, through sample.files.get."
            ) from None
        except OSError as error:  # how Pillow and NumPy report a bad file
            if not self.is_file:
                raise
            raise MediaError(f"its {self.column}: {error}") from None
        try:
            return [self.follow(value, view) for view in sample.views if self.follows] or [value]
        except DataError as error:
            raise DataError(f"The {self.column or 'target'} of {sample.path}: {error}") from None

    def label_unread(self, sample: Sample) -> Any:
        """For "targets": an unreadable sample's label in `batch.unread`, as plain numbers. None if it is unknown."""
        return None

    def join(self, values: list[list[Any]], share: Share) -> Any:
        """One rank's part of the batch, from what `render` gave. By default it calls `mix` and `stack`."""
        if share.mixes and type(self).mix is not Field.mix:
            pairs = (zip(own, values[min(at ^ 1, len(values) - 1)]) for at, own in enumerate(values))
            mixed = []
            for pair, mix, seed in zip(pairs, share.mixes, share.seeds):
                with seeded(self, seed, "mix", self.column or ""):
                    mixed.append([self.mix(own, other, mix) for own, other in pair])
            values = mixed
        if share.rows > 1:
            return self.stack([each[view % len(each)] for each in values[share.keep] for view in range(share.rows)])
        views = [self.stack(list(view)) for view in zip(*values[share.keep])]
        return views[0] if len(views) == 1 else views

    def finish(self, joined: Any) -> Any:
        """The batch's value. It runs in the main process, where the arrays have become tensors on the device."""
        return joined

    def can_gather(self, table: Samples) -> bool:
        """Whether `gather` serves this table. It is used only if that holds for every field."""
        return False

    def gather(self, table: Samples, rows: np.ndarray, share: Share) -> Any:
        """What `render` and `join` would give, straight from the table's arrays."""
        raise NotImplementedError


def _unfollowable(recipe: Recipe) -> str | None:
    if recipe.transform is not None:
        return "`transform`"
    if recipe.augment.backend == "timm":
        return "backend='timm'"
    return "AugMix" if recipe.training and str(recipe.augment.auto_augment).startswith("augmix") else None
