"""Image classification."""

from dataclasses import replace

from datamodules.base import DataModule
from datamodules.settings import check_count, check_type, settings
from datamodules.transforms.masks import Masking
from datamodules.transforms.recipe import Recipe


@settings
class ClassificationDataModule(DataModule):
    """Labelled images, as `[B, 3, H, W]` inputs. Takes the shared settings too.

    Args:
        views: Independently augmented views of each training image. With more than one, inputs are a list.
        masking: Adds SimMIM masks to every batch.

    Example:
        dm = ClassificationDataModule("photos/", batch_size=128, val_split=0.1)
        Trainer().fit(Model(dm.num_classes), dm)
    """

    views: int = 1
    masking: Masking | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("views", self.views)
        check_type("masking", self.masking, Masking)

    @property
    def _masking(self) -> Masking | None:
        return self.masking

    def _adapt_recipe(self, recipe: Recipe) -> Recipe:
        return replace(recipe, views=self.views if recipe.training else 1)
