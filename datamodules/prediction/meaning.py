"""What a model's outputs stand for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from datamodules.batch import Batch
from datamodules.errors import SettingError, some, warn
from datamodules.lightning.memory import Memory
from datamodules.metrics.outputs import KINDS, out_of_range, read_both_ways
from datamodules.metrics.predictions import combine_views
from datamodules.samples.catalog import Catalog

OUTPUTS = (*KINDS, "features")


def model_classes(catalog: Catalog, memory: Memory | None) -> list[str]:
    """The model's own come first, as the data may lack some or have no labels. Only `classes` renames."""
    return list(memory.classes if memory is not None and memory.classes and not catalog.given else catalog.classes)


@dataclass
class Meaning:
    """
    Attributes:
        target: "class", "multilabel", "value" or "features", or for `Answers`, "masks" or "boxes".
        names: Of the classes or values. If nothing has named them, the first outputs do, by position.
        outputs: What the user says that the model gives.
        codes: As in `Memory`.
    """

    target: str
    names: list[str]
    outputs: str | None = None
    codes: dict[Any, Any] | None = None

    @staticmethod
    def of(catalog: Catalog, memory: Memory | None, outputs: str | None) -> "Meaning":
        known = memory is not None and memory.target not in (None, "none")
        target = str(memory.target) if memory is not None and known else catalog.target
        if outputs == "features" or (outputs is None and target == "none"):
            return Meaning("features", [], outputs)
        if target == "value":
            return Meaning(target, memory.values if memory is not None and known else catalog.value_names, outputs)
        return Meaning("multilabel" if target == "multilabel" else "class", model_classes(catalog, memory), outputs)

    def piece(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """The "indices" of a batch's samples, with their "outputs" as float32 probabilities, values or features.

        While the model's outputs may be probabilities already, they are there as "given" too. Those are right if every
        piece of the split has them.
        """
        valid = batch.valid.cpu()
        indices, rows = combine_views(batch.indices.cpu()[valid], self._readings(outputs, valid), "mean")
        return {"indices": indices} | {name: each.clone() for name, each in zip(("outputs", "given"), rows.unbind(1))}

    def read(self, outputs: Any, valid: Tensor) -> Tensor:
        """The valid rows of a whole split."""
        return self._readings(outputs, valid)[:, -1]

    def _readings(self, outputs: Any, valid: Tensor) -> Tensor:
        """`[N, 1 or 2, K]`. A list holds views, which are averaged."""
        views = [self._rows(view, valid) for view in (outputs if isinstance(outputs, list) and outputs else [outputs])]
        if self.target not in ("class", "multilabel"):
            rows = torch.stack(views).mean(0)
            return rows.masked_fill(~rows.isfinite().all(1, keepdim=True), torch.nan)[:, None]
        both, logits = read_both_ways(views, several=self.target == "multilabel" or len(self.names) == 1)
        if self.outputs != "probabilities":
            return both[:, :1] if self.outputs == "logits" or logits.any() else both
        if any(out_of_range(view).any() for view in views):
            raise SettingError("outputs='probabilities', but the model's are not from 0 to 1. Leave it unset.")
        return both[:, 1:]

    def _rows(self, view: Any, valid: Tensor) -> Tensor:
        scores = self.target in ("class", "multilabel")
        fits = isinstance(view, Tensor) and view.shape[:1] == valid.shape and (view.is_floating_point() or not scores)
        if not fits or (view.ndim > 2 and self.outputs != "features"):
            got = f"{view.dtype}{list(view.shape)}" if isinstance(view, Tensor) else f"a {type(view).__name__}"
            maps = isinstance(view, Tensor) and view.ndim == 4
            raise SettingError(
                f"The model gave {got} for a batch of {len(valid)}. Let `predict_step` return a float tensor with one "
                "row of scores, values or features for each sample, or a list of those for several views."
                + " To write masks, give a folder as `save_to`."
                * maps
            )
        rows = view.detach().reshape(len(valid), view.shape[1:].numel()).float().cpu()[valid]
        binary = self.target == "class" and len(self.names) == 2 and rows.shape[1] == 1
        if self.target != "features" and not binary:
            self._name(rows.shape[1])
        return rows

    def _name(self, width: int) -> None:
        if not self.names and self.target == "value":
            self.names = ["value"] if width == 1 else [f"value {at}" for at in range(width)]
        elif not self.names and (width > 1 or self.target == "multilabel"):
            self.names = list(map(str, range(width)))
            warn(
                f"Nothing names the model's {width} outputs, so they are taken for the classes 0 to {width - 1}. Give "
                "`classes` or `target`, load the model or DataModule from its checkpoint, or set outputs='features'."
            )
        if len(self.names) != width:
            raise SettingError(
                f"The model gives {width} outputs, but there are {len(self.names)} "
                f"{'values' if self.target == 'value' else 'classes'} ({some(self.names)}). Give the model's `classes` "
                "or `target`, use the DataModule's `load_from_checkpoint`, or set outputs='features'."
            )
