"""An image's caption, as text or as tokens."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from datamodules.errors import DataError, MediaError, NoLabelsError, SettingError
from datamodules.fields.base import Field, Sample, Share
from datamodules.samples.captions import of_item
from datamodules.samples.datasets import Items
from datamodules.samples.request import Request
from datamodules.samples.table import CAPTIONS, Samples, Splits
from datamodules.seeds import derive, kept_globals, seed_globals

Tokenizer = Callable[[list[str]], Any]
_HOW = (
    "Put a .txt file beside each image, give a table with a `caption` column, or name the column with "
    "columns={'caption': ...}. For images without captions, pass data={'predict': ...}."
)


class Caption(Field):
    """Training draws one of an image's captions, and evaluation takes its first. An image that has none is bad."""

    column = CAPTIONS

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        self.tokenizer = tokenizer

    def ask(self, request: Request) -> Request:
        return replace(request, captions=True, cells=tuple(name for name in request.cells if name != CAPTIONS))

    def arrange(self, splits: Splits, request: Request, classes: list[str] | None) -> Splits:
        for split, table in ((split, table) for split, sets in splits.items() for table in sets.values()):
            if split != "predict" and table.stream is None and captions_at(table, 0) is None:
                read = " ".join(note.text for note in table.notes)
                raise NoLabelsError(f"The {split} split has no captions. {_HOW} What was read: {read}")
        return splits

    def load(self, sample: Sample) -> str:
        captions = None if sample.row < 0 else captions_at(sample.table, sample.row, sample.item)
        if captions is None and sample.row >= 0 and self.recipe.training:
            raise DataError(f"{sample.path} has no caption. Give (image, caption), or a mapping with a 'caption'.")
        if captions is None:
            return ""
        if not captions:
            raise MediaError("it has no caption")
        return captions[derive(sample.seed, "caption") % len(captions) if self.recipe.training else 0]

    def pad(self, value: str) -> str:
        return ""

    def stack(self, values: list[str]) -> list[str]:
        return values

    def join(self, values: list[list[Any]], share: Share) -> Any:
        captions = super().join(values, share)
        if self.tokenizer is None:
            return captions
        if self.recipe.collate is not None:
            raise SettingError("`collate` takes each image with its caption. Tokenise there, and give no `tokenizer`.")
        with kept_globals():
            seed_globals(derive(share.seeds[0], "tokenizer"))
            # Workers send arrays, since each tensor would cost a file of shared memory.
            return tree_map_only(Tensor, Tensor.numpy, tokenized(self.tokenizer, captions))


def tokenized(tokenizer: Tokenizer, captions: list[str]) -> Any:
    """Left to itself, a Hugging Face tokenizer gives ragged lists, in a mapping that is not moved to a device."""
    is_hugging_faces = hasattr(tokenizer, "model_max_length") and hasattr(tokenizer, "pad")
    options = {"padding": True, "truncation": True, "return_tensors": "pt"} if is_hugging_faces else {}
    tokens = tokenizer(captions, **options)
    return dict(tokens) if isinstance(tokens, Mapping) else tokens


def captions_at(table: Samples, row: int, item: Any = None) -> list[str] | None:
    """None if the data has no place for captions. A dataset's `item` is read unless it is given."""
    if CAPTIONS in table.cells:
        return table.cells[CAPTIONS][row].as_py()
    if not isinstance(store := table.store(row), Items):
        return None
    try:
        with kept_globals():
            return of_item(store.read(table.key(row)) if item is None else item, store.columns)
    except OSError:  # a bad file is reported when a batch needs it
        return []
