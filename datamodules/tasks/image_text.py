"""Images with captions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from datamodules.augment.options import Augment
from datamodules.batch import Batch
from datamodules.discovery.layouts.captions import LAYOUTS
from datamodules.errors import DataError, SettingError, some
from datamodules.fields.base import Field
from datamodules.fields.captions import Caption, captions_at, tokenized
from datamodules.metrics.pairs import pair_scores
from datamodules.samples.holding_out.grouping import numbered
from datamodules.samples.request import Request
from datamodules.samples.table import Samples
from datamodules.search.embeddings import as_embeddings
from datamodules.settings import settings
from datamodules.tasks import embedding
from datamodules.tasks.base import DataModule
from datamodules.tasks.embedding import Model

_SCALE = 0.9, 1.0
_TOWERS = ("encode_image", "encode_text"), ("get_image_features", "get_text_features")


@settings
class ImageTextDataModule(DataModule):
    """Images with captions, as `[B, 3, H, W]` inputs and a caption for each. Takes the shared settings too.

    A sample is an image. Training draws one of its captions, and evaluation batches have its first. Captions speak of
    colours and sides, so by default training only crops, to between 90% and all of the picture.

    Args:
        tokenizer: Runs in the workers on each batch's list of captions, and what it gives is the batch's targets. A
            Hugging Face tokenizer pads and truncates, and gives a dict of tensors. Without one, the targets are the
            list. It is `batch.labels` either way.

    Example:
        dm = ImageTextDataModule("captions.csv", tokenizer=tokenizer, val_split=0.1)
        dm.score(*dm.embed_split(model, "val"))["text_to_image/recall@1"]
    """

    tokenizer: Callable[[list[str]], Any] | None = None

    def check_settings(self) -> None:
        if self.tokenizer is not None and not callable(self.tokenizer):
            raise SettingError(
                f"tokenizer={self.tokenizer!r} must be a function of a list of captions. Load it first, as with "
                "transformers.AutoTokenizer.from_pretrained."
            )
        for name in ("target", "label_separator", "given_classes", "mixup"):
            if getattr(self, name) is not None:
                raise SettingError(f"`{name.removeprefix('given_')}` does not apply to captions. Leave it unset.")
        super().check_settings()

    def make_fields(self) -> dict[str, Field]:
        texts = {} if self.tokenizer is None else {"labels": Caption()}
        return {"inputs": super().make_fields()["inputs"], "targets": Caption(self.tokenizer)} | texts

    def make_request(self) -> Request:
        return replace(super().make_request(), layouts=LAYOUTS)

    def make_augment(self) -> Augment:
        augment = super().make_augment()
        if augment.given("crop") is None and augment.scale == Augment.scale:
            augment.scale = _SCALE
        return augment.with_defaults(hflip=0.0, crop_pct=1.0)

    def captions(self, split: str) -> list[str]:
        """All of the split's captions: those of the first of `dm.paths(split)`, then those of the second, and so on."""
        return [caption for own in self._captions_by_row(split) for caption in own]

    def embed(self, model: Model, batch: Batch) -> Tensor:
        """Run an image encoder on the batch, for one row for each image."""
        return _as_rows(model(batch.inputs))

    def embed_split(self, model: Any, split: str | None = None) -> tuple[Tensor, Tensor]:
        """The embeddings of `dm.paths(split)` and of `dm.captions(split)`, in those orders, as `score` takes them.

        They are made in evaluation mode, on the model's device. Where several ranks are running, call it on each: they
        share the work, and each gets all rows. A bad file gives a row of NaN, which `score` counts as a miss.

        Args:
            model: A module with the methods `encode_image(x)` and `encode_text(y)`, which take what a batch unpacks
                to, or a Hugging Face model such as CLIP. Or a pair of modules or methods, as
                `(image_encoder, text_encoder)`.
            split: By default the first that the data has of "test", "val" and "train".
        """
        split = split or self._scored_splits()[0]
        encode_image, encode_text = _towers(model)
        by_name = getattr(encode_text, "__name__", None) == _TOWERS[1][1]

        def encode(captions: list[str], device: torch.device | None) -> Tensor:
            y = captions if self.tokenizer is None else tokenized(self.tokenizer, captions)
            y = tree_map_only((Tensor, np.ndarray), lambda each: torch.as_tensor(each, device=device), y)
            return _as_rows(encode_text(**y) if by_name and isinstance(y, Mapping) else encode_text(y))

        images = embedding.gathered(self, encode_image, split)
        return images, embedding.gathered_texts(self, encode_text, encode, split)

    def score(self, image_embeddings: Any, text_embeddings: Any, split: str | None = None) -> dict[str, float]:
        """How often an image finds one of its captions, and a caption its image, by cosine similarity.

        Args:
            image_embeddings: One row for each of `dm.paths(split)`. `embed_split` gives both.
            text_embeddings: One row for each of `dm.captions(split)`.
            split: By default the one that has so many images and captions.

        Returns:
            "image_to_text/recall@k" and "text_to_image/recall@k" as fractions, for k of 1, 5 and 10. Each named set is
            scored by itself, under its name. Rows with NaN count as misses, and add "unanswered_images" and
            "unanswered_texts".
        """
        images, texts = as_embeddings(image_embeddings, "image"), as_embeddings(text_embeddings, "text")
        if images.shape[1] != texts.shape[1]:
            raise DataError(
                f"The image embeddings have {images.shape[1]} values and the text embeddings {texts.shape[1]}. "
                "Give those of one model, after its projections."
            )
        split, owners = self._fitting_split(len(images), len(texts), split)
        if split in ("val", "test"):
            self.checkpoint_memory.check_embedded(split)
        shown, sets = _images_shown(self._table(split)), self.read_catalog().sets(split)
        scores: dict[str, float] = {}
        for name, rows in sets.items():
            own, said = slice(rows.start, rows.stop), slice(*owners.searchsorted([rows.start, rows.stop]))
            found = pair_scores(images[own], texts[said], owners[said] - rows.start, shown[own])
            scores |= {f"{name}/{key}" if len(sets) > 1 else key: value for key, value in found.items()}
        return scores

    def _table(self, split: str) -> Samples:
        if self.read_catalog().is_stream(split):
            raise DataError(f"The {split} split is a stream, which has no list of captions. Give a map-style dataset.")
        return self.read_catalog().table(split).whole()

    def _captions_by_row(self, split: str) -> list[list[str]]:
        table = self._table(split)
        if captions_at(table, 0) is None:
            raise DataError(f"The {split} split has no captions. `dm.predict(image_encoder)` embeds images alone.")
        return [captions_at(table, row) or [] for row in range(len(table))]

    def _scored_splits(self) -> list[str]:
        catalog = self.read_catalog()
        return [split for split in ("test", "val", "train", "predict") if split in catalog]

    def _fitting_split(self, images: int, texts: int, given: str | None) -> tuple[str, np.ndarray]:
        """The split that the embeddings are of, and the row of each of its captions."""
        catalog, splits = self.read_catalog(), [given] if given else self._scored_splits()
        sizes = {split: len(catalog.table(split)) for split in splits}
        counts = {split: list(map(len, self._captions_by_row(split))) for split in splits if sizes[split] == images}
        fitting = [split for split, own in counts.items() if sum(own) == texts]
        if not fitting:
            has = [
                f"{s} has {sizes[s]:,} images" + (f" and {sum(counts[s]):,} captions" if s in counts else "")
                for s in splits
            ]
            raise DataError(
                f"There are {images:,} image embeddings and {texts:,} text embeddings, but {some(has)}. Give the "
                "images' first and then those of all the captions, as in dm.score(*dm.embed_split(model, split))."
            )
        # Splits that are built alike give the same scores, so it does not matter which is meant.
        alike = {(*counts[s], *catalog.sets(s).values(), *_images_shown(self._table(s))) for s in fitting}
        if len(alike) > 1:
            raise SettingError(f"The embeddings could be those of {' or '.join(fitting)}. Say which, with split=.")
        return fitting[0], np.arange(images).repeat(counts[fitting[0]])


def _towers(model: Any) -> tuple[Any, Any]:
    if isinstance(model, tuple | list) and len(model) == 2 and all(map(callable, model)):
        return model[0], model[1]
    for image, text in _TOWERS:
        if hasattr(model, image) and hasattr(model, text):
            return getattr(model, image), getattr(model, text)
    raise SettingError(
        f"{type(model).__name__} has no methods `encode_image` and `encode_text`. Add them, or pass a pair of modules, "
        "as in dm.embed_split((model.image_tower, model.text_tower), 'val')."
    )


def _as_rows(output: Any) -> Tensor:
    """Hugging Face's models wrap their embeddings."""
    wrapped = (getattr(output, name, None) for name in ("image_embeds", "text_embeds", "pooler_output"))
    output = next((each for each in wrapped if each is not None), output)
    if not isinstance(output, Tensor) or output.ndim != 2:
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise SettingError(f"The encoder returned {found}. Let it return a [B, D] tensor, with one row for each input.")
    return output.float()


def _images_shown(table: Samples) -> np.ndarray:
    """A number for each row that is the same where the data says that the image is: by its id, or by its path."""
    return numbered(table.get("image", row) or (id(table.store(row)), table.key(row)) for row in range(len(table)))
