"""From a trained model to a table of answers, and to serving."""

import contextlib
import functools
import json
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor

from datamodules.batch import Batch
from datamodules.errors import (
    DataError,
    DataNotFoundError,
    SettingError,
)
from datamodules.lightning.memory import BY_SPLIT, Memory
from datamodules.lightning.plain_models import as_module, predicts_itself, quiet_trainer, spawns
from datamodules.loading.loader import EvaluationLoader
from datamodules.prediction.answers import Answers, by_row
from datamodules.prediction.assembly import assemble
from datamodules.prediction.digests import code_digests, weights_digest
from datamodules.prediction.gatherer import Gatherer
from datamodules.prediction.meaning import OUTPUTS, Meaning
from datamodules.prediction.progress import remove_progress
from datamodules.prediction.released_progress import has_released_pieces, released_job
from datamodules.prediction.serving import EvaluationTransform
from datamodules.prediction.table import PredictionTable
from datamodules.samples.tiles import first_rows
from datamodules.settings import check_choice, snapshot
from datamodules.tasks.catalog_reader import Absent
from datamodules.tasks.options import for_split
from datamodules.tasks.stored_settings import preprocessing
from datamodules.writing.signatures import unsigned_column

if TYPE_CHECKING:
    from datamodules.tasks.base import DataModule


def eval_transform(dm: "DataModule", split: str) -> Callable[[Any], Any]:
    check_choice("split", split, ("val", "test", "predict"))
    classes = loaded.classes if (loaded := dm.checkpoint_memory.loaded) and dm.given_classes is None else None
    if classes is None and isinstance(dm.given_classes, list):
        classes = [*dm.reserved_classes, *dm.catalog_reader.without_reserved(dm.given_classes)]
    if classes is None and not isinstance(dm.data, Absent):
        with contextlib.suppress(DataNotFoundError):
            classes = dm.classes
    blank = dm.catalog_reader.without_data(split, classes or [])
    # With a `collate`, batches are made on the CPU and in memory of their own, even inside someone's worker.
    blank.collate, blank.cache = list, None
    image = blank.planner.make_pipeline(split, training=False).image
    return EvaluationTransform(
        image, dm.make_shape(training=False), classes or [], snapshot(getattr(dm, "tiles", None))
    )


def predict(
    dm: "DataModule",
    model: Any,
    trainer: Any,
    split: str | None,
    outputs: str | None,
    ckpt_path: Any,
    progress: Any,
    save_to: Any,
) -> PredictionTable:
    check_choice("outputs", outputs, OUTPUTS)
    split, trainer = split or split_to_predict(dm), trainer or quiet_trainer(model)
    module, outputs = as_module(model, trainer), outputs or ("features" if hasattr(dm, "embed") else None)
    _check_predicting(dm, split, trainer, ckpt_path, progress)
    make_answers = functools.partial(dm.make_answers, split, outputs, save_to)
    answers, own_progress = make_answers(), None
    if answers is None and save_to is not None:
        raise SettingError(f"save_to={save_to!r} is for masks. Call `save` on the table that `predict` gives.")
    if answers and progress is None and ckpt_path is None and not dm.read_catalog().is_stream(split):
        own_progress = answers.progress
    with contextlib.ExitStack() as stack:
        folder, code, handover = None, dict[str, str](), None
        if (kept := own_progress or progress) is not None:
            job = _job(dm, module, trainer, split, (outputs, type(answers).__name__) if answers else outputs)
            folder = Path(kept).expanduser() / job
            code = code_digests(module)
        if spawns(trainer):
            handover = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pieces.pt")
        gatherer = Gatherer(split, outputs, folder, code, handover)
        if folder is not None and has_released_pieces(folder.parent) and not dm.read_catalog().is_sharded(split):
            memory = dm.checkpoint_memory.make()
            gatherer.released = folder.with_name(released_job(dm.read_catalog(), memory, module, split, outputs))
        stack.enter_context(dm.checkpoint_memory.serving(None if ckpt_path else model, embeds=outputs == "features"))
        stack.enter_context(_with(dm.planner, gatherer=gatherer))
        stack.enter_context(
            _with(dm, predict_dataloader=functools.partial(_gathered_loader, dm, gatherer, make_answers))
        )
        if not predicts_itself(module):
            stack.enter_context(_with(module, predict_step=forward_step(dm, model)))
        stack.callback(lambda: trainer.callbacks.remove(gatherer))
        trainer.callbacks.append(gatherer)
        for gatherer.checks in (True, False):  # if kept rows prove wrong, a second pass predicts them
            trainer.predict(module, datamodule=dm, return_predictions=False, ckpt_path=ckpt_path)
            pieces, answers = gatherer.pieces, gatherer.answers
            if handover and handover.exists():
                pieces, state = torch.load(handover, weights_only=True)
                if state is not None:  # as the ranks did
                    dm.checkpoint_memory.follow(Memory.of(state))
                answers = make_answers()
            if not any(piece.get("refuted") for piece in pieces):
                break
    if not pieces:
        raise DataError(f"Nothing of the {split} split was predicted. Check the Trainer's limit_predict_batches.")
    for piece in pieces:  # of other ranks too
        dm.planner.bad_files.causes.update(piece["failures"])
    catalog, meaning = dm.read_catalog(), Meaning(**pieces[-1]["meaning"])
    table = assemble(catalog, split, meaning, pieces, dm.extras)
    if answers is not None:
        if reading := answers.other_reading(found := by_row(pieces, len(table))):
            return predict(dm, model, trainer, split, reading, ckpt_path, progress, save_to)
        table = answers.table(replace(table, outputs=table.outputs[:, :0]), meaning, found)
    if own_progress is not None and trainer.local_rank == 0:
        remove_progress(own_progress)
    if table.target == "features" and not (ckpt_path and spawns(trainer)):
        table.maker = describe_maker(dm, model)
    weakref.finalize(table, id, catalog)  # its files stay inputs for as long as the table can be saved
    return table


def describe_maker(dm: "DataModule", model: torch.nn.Module) -> str:
    """Saved with embeddings, as JSON. The weights are rounded, as a Trainer's precision may have done."""
    steps = preprocessing(dm)
    steps |= {name: steps[name]["test"] for name in BY_SPLIT}
    return json.dumps({"the weights' digest": weights_digest(model, torch.bfloat16)} | steps, skipkeys=True)


def forward_step(dm: "DataModule", model: Callable[[Any], Any]) -> Callable[..., Any]:
    """The `predict_step` for a model that has none. SlowFast's two pathways are one input, and not two views."""
    run = getattr(dm, "embed", _on_all if getattr(dm, "slowfast_alpha", None) else _on_each_view)
    return functools.partial(_step, run, model)


def split_to_predict(dm: "DataModule") -> str:
    catalog = dm.read_catalog()
    return next(name for name in ("predict", "test", "val", *catalog.splits()) if name in catalog)


def _check_predicting(dm: "DataModule", split: str, trainer: Any, ckpt_path: Any, progress: Any) -> None:
    check_choice("split", split, dm.make_request().splits)
    stream = dm.read_catalog().is_stream(split)
    if (shards := dm.read_catalog().table(split).shards) is not None:
        shards.check_listable()
    if for_split(dm.collate, "val" if split == "train" else split) is not None:
        raise SettingError("`predict` needs Batches, which know their files. Leave `collate` unset for this split.")
    if stream and dm.sharded_stream and trainer.world_size > 1:
        raise SettingError("A sharded stream has no order across devices. Predict on one device.")
    if progress is not None and (stream or ckpt_path is not None):
        raise SettingError(
            "`progress` has to know the files and the weights ahead. Use it without a stream, and load the model "
            "yourself in place of `ckpt_path`."
        )


def _job(dm: "DataModule", module: Any, trainer: Any, split: str, outputs: object) -> str:
    """A name for the data, the settings, the weights and the precision. Each piece tells of its files and code."""
    catalog, memory = dm.read_catalog(), dm.checkpoint_memory.make()
    settings = {name: value for name, value in memory.settings.items() if not name.endswith("batch_size")}
    data = catalog.digest(split), catalog.location(), split, memory.classes, memory.preprocessing, settings
    model = outputs, weights_digest(module), trainer.precision, torch.get_float32_matmul_precision()
    digest, table = xxhash.xxh3_64(repr((data, model)).encode(errors="backslashreplace")), catalog.table(split).whole()
    for name, column in sorted(table.columns.items()):
        digest.update(b"" if column.dtype == object else name.encode() + column.tobytes())
    for name, column in sorted(table.cells.items()):
        digest.update(ascii((name, unsigned_column(column.take(first_rows(table))).to_pylist())).encode())
    return digest.hexdigest()


def make_table(
    dm: "DataModule", split: str, indices: Tensor, outputs: Tensor, labels: Mapping[int, Any] | None = None
) -> PredictionTable:
    """For outputs that were gathered some other way, as by `metrics.Predictions`. Only a stream needs `labels`."""
    catalog = dm.read_catalog()
    meaning = Meaning.of(
        catalog, dm.checkpoint_memory.of_model(), "features" if hasattr(dm, "embed") else "probabilities"
    )
    rows = meaning.read(outputs, torch.ones(len(outputs), dtype=torch.bool))
    piece = {
        "indices": indices.cpu(),
        "tried": indices,
        "outputs": rows,
        "failures": dm.planner.bad_files.of_all_ranks(),
    }
    further = {} if labels is None else {"": [labels[row] for row in indices.tolist()]}
    return assemble(catalog, split, meaning, [piece | {"further": further, "unread": labels or {}}], dm.extras)


def _gathered_loader(
    dm: "DataModule", gatherer: Gatherer, make_answers: Callable[[], Answers | None]
) -> EvaluationLoader:
    """One loader for all of a split's named sets, so that `predict_step` needs no `dataloader_idx`."""
    feed = dm.planner.make_whole_feed(gatherer.split)
    gatherer.answers = make_answers()  # only now, as the model's checkpoint may have given tiles or another style
    gatherer.skip_finished(feed, dm)
    return dm.evaluation_loader(gatherer.split)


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
