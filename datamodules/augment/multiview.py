"""The `views` setting: how many views training makes of a sample, and by which recipes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.augment.options import Augment
from datamodules.augment.presets import PRESETS
from datamodules.augment.recipe import Recipe
from datamodules.errors import SettingError, some
from datamodules.settings import Size, as_size, check_choice, check_count, snapshot

MOST_VIEWS = 256


@dataclass(frozen=True)
class Views:
    """`given` is a count, a list of recipes, or the name of a preset, which is then made for `image_size`."""

    given: int | str | Sequence[Augment] = 1
    image_size: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.given, str):
            check_choice("views", self.given, PRESETS)
        elif not isinstance(self.given, Sequence):
            check_count("views", self.given)
        elif not self.given or not all(isinstance(view, Augment) for view in self.given):
            raise SettingError(f"views={self.given!r} must be a count, a preset's name or a list of Augment objects.")
        elif len(self.given) > MOST_VIEWS:
            raise SettingError(f"`views` has {len(self.given):,} recipes, past the limit of {MOST_VIEWS}.")

    @property
    def has_recipes(self) -> bool:
        return isinstance(self.given, Sequence)

    @property
    def first(self) -> Augment | None:
        """It stands in for a missing `augment`, so that evaluation matches."""
        listed = self.has_recipes and not isinstance(self.given, str)
        return snapshot(self.given[0]) if listed else None  # type: ignore[index,return-value]

    def image_size_with(self, augment: Augment | None) -> Any:
        """The first view's, where neither the user nor `augment` gives one."""
        if self.image_size is not None or getattr(augment, "model_size", None):
            return self.image_size
        return self.first and self.first.model_size

    def recipes(self, recipe: Recipe) -> list[tuple[Augment, Size | None]]:
        """Each view's recipe, and its size unless that is the step's."""
        if not recipe.training or not isinstance(self.given, Sequence):
            return [(recipe.augment, None)] * (self.given if recipe.training else 1)  # type: ignore[operator]
        if isinstance(self.given, str):
            views = [Augment(**each) for each in PRESETS[self.given](min(as_size("image_size", self.image_size)))]
        else:
            views = list(map(snapshot, self.given))
        if recipe.transform is not None or any(each.backend != "fast" for each in (recipe.augment, *views)):
            raise SettingError(
                "`views` with recipes takes the place of a training `transform` and of backend='timm'. "
                "Give one; a transform may return a list of views."
            )
        views = [view.for_regression() for view in views] if recipe.regression else views
        sizes = [None if view.size is None else as_size("size", view.size) for view in views]
        if recipe.mixup is not None and len({size or as_size("image_size", self.image_size) for size in sizes}) > 1:
            raise SettingError("`mixup` needs all `views` to have one size. Drop it, or give them one.")
        return [(_normalised_as(recipe.augment, view, at), size) for at, (view, size) in enumerate(zip(views, sizes))]

    def check_replaces(self, augment: Augment | None) -> None:
        if self.has_recipes and augment and (unused := snapshot(augment).changes(training=True)):
            raise SettingError(
                f"`views` takes the place of `augment` in training, so its {some(unused)} would not be used. "
                "Move that into the views, and keep in `augment` what evaluation needs."
            )


def _normalised_as(shared: Augment, view: Augment, at: int) -> Augment:
    if view.model is None:
        view = view.with_defaults(mean=shared.mean, std=shared.std, interpolation=shared.interpolation)
    if (view.mean, view.std) != (shared.mean, shared.std):
        raise SettingError(
            f"views[{at}] has mean={view.mean} and std={view.std}, but evaluation has {shared.mean} and {shared.std}. "
            "All share one normalisation, so give it once, in `augment`."
        )
    return view
