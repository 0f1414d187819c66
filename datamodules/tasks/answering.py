"""From a trained model to a table of answers, and to serving."""

import contextlib
import functools
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor

from datamodules.answers.assembling import assemble
from datamodules.answers.gathering import Gatherer
from datamodules.answers.guard import INPUTS
from datamodules.answers.identity import code_digests, weights_digest
from datamodules.answers.meaning import OUTPUTS, Meaning
from datamodules.answers.memory import BY_SPLIT, Memory
from datamodules.answers.plain import place_to_plain
from datamodules.answers.serving import EvaluationTransform
from datamodules.answers.signatures import unsigned_column
from datamodules.answers.table import PredictionTable
from datamodules.batch import Batch
from datamodules.errors import DataError, DataNotFoundError, SettingError
from datamodules.loading.loader import EvaluationLoader
from datamodules.samplers.feeds import Feed
from datamodules.settings import check_choice
from datamodules.sources.catalog import Catalog
from datamodules.tasks.data import Absent
from datamodules.tasks.options import for_split
from datamodules.tasks.remembering import Remembering
from datamodules.trainer.models import trained_with
from datamodules.trainer.predicting import as_module, predicts_itself, quiet_trainer, spawns

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Answering(Remembering):
    evaluation_loader: Callable[..., EvaluationLoader]
    _gatherer: Gatherer | None = None

    def eval_transform(self, split: str = "predict") -> Callable[[Any], Any]:
        """The evaluation preprocessing as a plain callable, for serving. It can be pickled, and needs no data.

        It takes a path, bytes, an open file, a Pillow image or an array, and gives what a row of `batch.inputs` would
        be. Where a video has several clips or crops, it gives all of its rows. Its `classes` are the class names.
        """
        check_choice("split", split, ("val", "test", "predict"))
        classes = self.remembered.classes if self.remembered and self.given_classes is None else None
        if classes is None and isinstance(self.given_classes, list):
            classes = list(map(str, self.given_classes))
        if classes is None and not isinstance(self.data, Absent):
            with contextlib.suppress(DataNotFoundError):
                classes = self.classes
        blank = self.without_data(split, classes or [])
        # With a `collate`, batches are made on the CPU and in memory of their own, even inside someone's worker.
        blank.collate, blank.cache = list, None
        image = blank.make_pipeline(split, training=False).image
        return EvaluationTransform(image, self.make_shape(training=False), classes or [])

    def predict(
        self,
        model: Any,
        trainer: Any = None,
        *,
        split: str | None = None,
        outputs: str | None = None,
        ckpt_path: str | os.PathLike | None = None,
        progress: str | os.PathLike | None = None,
    ) -> PredictionTable:
        """Run `trainer.predict`, and give every rank the answers as one table in file order.

        Args:
            model: A LightningModule or any `nn.Module`. Its `predict_step`, or else its `forward`, gives a row for
                each sample. Views are averaged: a list of outputs, or the rows of one video.
            trainer: With any number of devices. By default, a new one on a single device.
            split: By default the first that the data has of "predict", "test", "val" and "train". It is always read
                in order and without augmentation.
            outputs: What the model gives: "logits", "probabilities" or "features". By default, class scores are
                probabilities if all of the split's look so, and else logits. It is the values themselves for
                regression, and features for retrieval or no target.
            ckpt_path: Weights for the Trainer to load first, such as "best".
            progress: A folder in which finished rows are kept, so that the same call goes on after an interruption.
                They are reused only for the same files, settings, model and precision.

        Example:
            dm.predict(model, trainer).save("predictions.csv")
        """
        check_choice("outputs", outputs, OUTPUTS)
        split, trainer = split or self.split_to_predict(), trainer or quiet_trainer(model)
        module, outputs = as_module(model, trainer), outputs or ("features" if hasattr(self, "embed") else None)
        self._check_predicting(split, trainer, ckpt_path, progress)
        with contextlib.ExitStack() as stack:
            folder, code, handover = None, dict[str, str](), None
            if progress is not None:
                folder = Path(progress).expanduser() / self._job(module, trainer, split, outputs)
                code = code_digests(module)
            if spawns(trainer):
                handover = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pieces.pt")
            gatherer = Gatherer(split, outputs, folder, code, handover)
            known = None if ckpt_path else trained_with(model)  # spawned ranks would not know
            own = {"remembered": Memory.of(known)} if known else {}
            stack.enter_context(_with(self, _gatherer=gatherer, predict_dataloader=self._gathered_loader, **own))
            if not predicts_itself(module):
                stack.enter_context(_with(module, predict_step=self.forward_step(model)))
            stack.callback(lambda: trainer.callbacks.remove(gatherer))
            trainer.callbacks.append(gatherer)
            for gatherer.checks in (True, False):  # if kept rows prove wrong, a second pass predicts them
                trainer.predict(module, datamodule=self, return_predictions=False, ckpt_path=ckpt_path)
                pieces = torch.load(handover, weights_only=True) if handover and handover.exists() else gatherer.pieces
                if not any(piece.get("refuted") for piece in pieces):
                    break
        if not pieces:
            raise DataError(f"Nothing of the {split} split was predicted. Check the Trainer's limit_predict_batches.")
        for piece in pieces:  # of other ranks too
            self.bad_files.causes.update(piece["failures"])
        table = assemble(catalog := self.read_catalog(), split, Meaning(**pieces[-1]["meaning"]), pieces, self.extras)
        if table.target == "features" and not (ckpt_path and spawns(trainer)):
            table.maker = self.describe_maker(model)
        weakref.finalize(table, id, catalog)  # its files stay inputs for as long as the table can be saved
        return table

    def describe_maker(self, model: torch.nn.Module) -> str:
        # Saved with embeddings, as JSON. The weights are rounded, as a Trainer's precision may have done.
        steps = self.preprocessing()
        steps |= {name: steps[name]["test"] for name in BY_SPLIT}
        return json.dumps({"the weights' digest": weights_digest(model, torch.bfloat16)} | steps, skipkeys=True)

    def read_catalog(self) -> Catalog:
        if (catalog := super().read_catalog()) not in INPUTS:
            given = self.data, self.given_classes, self.exclude, getattr(self, "distractors", None)
            INPUTS[catalog] = [place_to_plain(each, "", []) for each in given]
        return catalog

    def forward_step(self, model: Callable[[Any], Any]) -> Callable[..., Any]:
        # The `predict_step` for a model that has none. SlowFast's two pathways are one input, and not two views.
        run = getattr(self, "embed", _on_all if getattr(self, "slowfast_alpha", None) else _on_each_view)
        return functools.partial(_step, run, model)

    def split_to_predict(self) -> str:
        catalog = self.read_catalog()
        return next(name for name in ("predict", "test", "val", *catalog.splits()) if name in catalog)

    def _check_predicting(self, split: str, trainer: Any, ckpt_path: Any, progress: Any) -> None:
        check_choice("split", split, self.make_request().splits)
        stream = self.read_catalog().is_stream(split)
        if for_split(self.collate, "val" if split == "train" else split) is not None:
            raise SettingError("`predict` needs Batches, which know their files. Leave `collate` unset for this split.")
        if stream and self.sharded_stream and trainer.world_size > 1:
            raise SettingError("A sharded stream has no order across devices. Predict on one device.")
        if progress is not None and (stream or ckpt_path is not None):
            raise SettingError(
                "`progress` has to know the files and the weights ahead. Use it without a stream, and load the model "
                "yourself in place of `ckpt_path`."
            )

    def _job(self, module: Any, trainer: Any, split: str, outputs: str | None) -> str:
        """A name for the data, the settings, the weights and the precision. Each piece tells of its files and code."""
        catalog, memory = self.read_catalog(), self.make_memory()
        settings = {name: value for name, value in memory.settings.items() if not name.endswith("batch_size")}
        data = catalog.digest(split), catalog.location(), split, memory.classes, memory.preprocessing, settings
        model = outputs, weights_digest(module), trainer.precision, torch.get_float32_matmul_precision()
        digest, table = xxhash.xxh3_64(repr((data, model)).encode(errors="backslashreplace")), catalog.table(split)
        for name, column in sorted(table.columns.items()):
            digest.update(b"" if column.dtype == object else name.encode() + column.tobytes())
        for name, column in sorted(table.cells.items()):
            digest.update(ascii((name, unsigned_column(column).to_pylist())).encode())
        return digest.hexdigest()

    def _gathered_loader(self) -> EvaluationLoader:
        """One loader for all of a split's named sets, so that `predict_step` needs no `dataloader_idx`."""
        assert self._gatherer is not None
        self._gatherer.skip_finished(super().make_evaluation_feed(self._gatherer.split), self)
        return self.evaluation_loader(self._gatherer.split)

    def make_evaluation_feed(self, split: str, name: str | None = None) -> Feed:
        feed, gatherer = super().make_evaluation_feed(split, name), self._gatherer
        return gatherer.remaining(feed) if gatherer is not None and gatherer.split == split else feed

    def make_table(
        self, split: str, indices: Tensor, outputs: Tensor, labels: Mapping[int, Any] | None = None
    ) -> PredictionTable:
        # For outputs that were gathered some other way, as by `metrics.Predictions`. Only a stream needs `labels`.
        catalog = self.read_catalog()
        meaning = Meaning.of(catalog, self.find_memory(), "features" if hasattr(self, "embed") else "probabilities")
        rows = meaning.read(outputs, torch.ones(len(outputs), dtype=torch.bool))
        piece = {"indices": indices.cpu(), "tried": indices, "outputs": rows, "failures": self.bad_files.of_all_ranks()}
        further = {} if labels is None else {"": [labels[row] for row in indices.tolist()]}
        return assemble(catalog, split, meaning, [piece | {"further": further, "unread": labels or {}}], self.extras)

    def plot_confusion(self, table: PredictionTable) -> "Figure":
        """Plot how each class's samples were predicted. Of many classes, it shows those that are confused most."""
        from datamodules.previews.mistakes import draw_confusion

        return draw_confusion(table.pairs(), table.classes)

    def show_mistakes(self, table: PredictionTable, *, limit: int = 16) -> "Figure":
        """Draw the samples that the model got wrong with the most confidence, or for regression by the most."""
        from datamodules.previews.mistakes import draw_mistakes

        pipeline = self.make_pipeline(table.split, training=False)
        return draw_mistakes(table, pipeline, self.make_shape(training=False), limit)


def _step(run: Callable[[Any, Batch], Any], model: Any, batch: Batch, batch_idx: int = 0) -> Any:
    return run(model, batch)


def _on_all(model: Any, batch: Batch) -> Any:
    return model(batch.inputs)


def _on_each_view(model: Any, batch: Batch) -> Any:
    return [model(view) for view in batch.inputs] if isinstance(batch.inputs, list) else model(batch.inputs)


@contextlib.contextmanager
def _with(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)
