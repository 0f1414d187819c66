"""`datamodules search`."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from omegaconf import DictConfig, OmegaConf

from datamodules.cli.checkpoints import restore
from datamodules.cli.outputs import check_run_folder, output_path, run_folder
from datamodules.cli.trainers import build_trainer
from datamodules.errors import DataError, SettingError, warn
from datamodules.previews.drawing import NEUTRAL
from datamodules.previews.rankings import Tile, draw_lines, first_view
from datamodules.search.refining import as_steps, compare
from datamodules.search.saved import Saved, read_saved
from datamodules.settings import check_count
from datamodules.tasks.base import DataModule
from datamodules.tasks.predictions import describe_maker, forward_step
from datamodules.writing.files import write_csv, writing

_PICTURES = (".png", ".jpg", ".pdf", ".svg")
_SHOWN_QUERIES, _SHOWN_RESULTS = 8, 10


def run(config: DictConfig) -> None:
    """List and draw the nearest images in embeddings=FILE.npz for each new image in datamodule.data."""
    if config.embeddings is None or OmegaConf.is_missing(config.datamodule, "data"):
        raise SettingError("Say what to search in and for, as in embeddings=gallery.npz datamodule.data=new.jpg")
    check_count("top", config.top)
    steps, chosen = as_steps(config.refine), output_path(config, "results.csv", (".csv", *_PICTURES))
    listed = chosen if chosen.suffix.lower() == ".csv" else run_folder() / "results.csv"
    drawn = chosen if chosen != listed else run_folder() / "results.png"
    check_run_folder((drawn if chosen == listed else listed).name)
    saved = read_saved(file := Path(str(config.embeddings)).expanduser())
    dm, model = _restored(config)
    trainer = build_trainer(config, model)
    table = dm.predict(model, trainer, split="predict", outputs="features")
    if not table.readable.any():
        raise DataError(f"None of the images to search for can be read, such as {dm.paths('predict')[0]}. Give others.")
    if (width := table.outputs.shape[1]) != saved.embeddings.shape[1]:
        raise SettingError(
            f"This model gives {width} values, and {file} has {saved.embeddings.shape[1]}. Use the model that made it."
        )
    _check_model(dm, model, trainer, saved, file)
    if not trainer.is_global_zero:
        return
    if saved.unread:
        warn(f"{saved.unread:,} files in {file} have no embedding, and cannot be found. Its `errors` say why.")
    rows, top = np.flatnonzero(table.readable), min(config.top, len(saved.paths))
    comparison = compare(table.outputs[rows], saved.embeddings, getattr(dm, "distance", "cosine"), steps)
    scores, positions = (each.numpy() for each in comparison.nearest(top))
    queries = [dm.paths("predict")[row] for row in rows.tolist()]
    _print(queries, saved, scores, positions)
    columns = {"query": np.repeat(queries, top), "rank": np.tile(np.arange(1, top + 1), len(rows))}
    columns |= {"path": saved.paths[positions.ravel()], "label": saved.labels[positions.ravel()]}
    write_csv(listed, pa.table({name: _storable(cells) for name, cells in columns.items()} | {"score": scores.ravel()}))
    with writing(drawn, "wb") as picture:
        _draw(dm, rows, saved, scores, positions).savefig(picture, format=drawn.suffix[1:].lower())
    print(f"Wrote {listed} and {drawn}")


def _restored(config: DictConfig) -> tuple[DataModule, Any]:
    """Every given image is a query, whatever its folder is called."""
    config.datamodule.data = {"predict": config.datamodule.data}
    for name in {"camera_pattern", "distractors"} & set(config.datamodule):  # they serve only scores
        config.datamodule[name] = None
    dm, model = restore(config)
    if dm.make_request().video:
        raise SettingError("`search` is for images. Choose datamodule=retrieval or datamodule=classification.")
    if not dm.open_classes:
        if not callable(getattr(model, "features", None)):
            raise SettingError(f"`search` needs {type(model).__name__} to have a method `features(inputs)`.")
        model.predict_step = forward_step(dm, model.features)
    return dm, model


def _of_files(dm: DataModule, paths: list[str]) -> DataModule:
    other = copy.copy(dm)
    other.data, other.num_workers = {"predict": paths}, 0
    other.root = other.columns = other.layout = other.exclude = other.cache = None
    other.extras = ()
    return other


def _check_model(dm: DataModule, model: Any, trainer: Any, saved: Saved, file: Path) -> None:
    """Another model would give results that look plausible and mean nothing, so embed some saved images again.

    Failing that, go by what the file says of its model.
    """
    spread = np.unique(np.linspace(0, len(saved.paths) - 1, 20).astype(int))
    rows = [row for row in spread.tolist() if os.path.isfile(saved.paths[row])][:3]
    changes = saved.differences(describe_maker(dm, model))
    fix = "Use the weights, preprocessing and precision that made them, or embed the gallery again."
    if not rows or "box" in (getattr(dm, "eval_views", None) or ()):  # the file does not hold their boxes
        if changes:
            raise DataError(f"This model does not give the embeddings in {file}: {'; '.join(changes)}. {fix}")
        if changes is None:
            warn(
                f"{file} does not say which model made it, and its images, such as {saved.paths[0]}, cannot be "
                "embedded again here. So the model is not checked. Write the file again to have it checked."
            )
        return
    again = _of_files(dm, saved.paths[rows].tolist()).predict(model, trainer, outputs="features").outputs
    alike = float(_similarities(again, saved.embeddings[rows]).max())
    # An untrained model gives nearly the same for every image. A model that is known may still round otherwise.
    apart = 1 - float(_similarities(saved.embeddings[spread], saved.embeddings[np.roll(spread, 1)]).median())
    if 1 - alike > (0.02 if changes == [] else np.clip(apart / 10, 1e-6, 0.002)):
        cause = "; ".join(changes or [f"for {saved.paths[rows[0]]} and others, the similarity is at most {alike:.4f}"])
        raise DataError(f"This model does not give the embeddings in {file}: {cause}. {fix}")


def _similarities(first: np.ndarray, second: np.ndarray) -> torch.Tensor:
    return torch.cosine_similarity(torch.from_numpy(first).double(), torch.from_numpy(second).double()).nan_to_num()


def _storable(cells: np.ndarray) -> Any:
    """File names need not be UTF-8."""
    return list(map(_printable, cells.tolist())) if cells.dtype.kind == "U" else cells


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _print(queries: list[str], saved: Saved, scores: np.ndarray, positions: np.ndarray) -> None:
    for query, values, found in zip(queries[:_SHOWN_QUERIES], scores, positions):
        lines = [f"{rank:>4}  {value:.4f}  {saved.paths[at]}" for rank, (value, at) in enumerate(zip(values, found), 1)]
        print(_printable("\n".join([query, *lines])))
    if len(queries) > _SHOWN_QUERIES:
        print(f"The table has {len(queries) - _SHOWN_QUERIES:,} more queries.")


def _draw(dm: DataModule, rows: np.ndarray, saved: Saved, scores: np.ndarray, positions: np.ndarray) -> Any:
    shape, shown = dm.make_shape(training=False), positions[:_SHOWN_QUERIES, :_SHOWN_RESULTS]
    files, pixels = [at for at in np.unique(shown).tolist() if os.path.isfile(saved.paths[at])], {}
    if files:
        gallery = _of_files(dm, saved.paths[files].tolist()).planner.make_pipeline("predict", training=False)
        pixels = {at: first_view(gallery, shape, row) for row, at in enumerate(files)}
    queries, lines = dm.planner.make_pipeline("predict", training=False), []
    for row, values, found in zip(rows.tolist(), scores, shown.tolist()):
        lines.append([Tile(first_view(queries, shape, row), ["query", _name(queries.table.key(row))], "black")])
        for rank, (value, at) in enumerate(zip(values, found), 1):
            words = [f"{rank}: {value:.3f}", _name(saved.labels[at] or saved.paths[at])]
            lines[-1].append(Tile(pixels.get(at), words, NEUTRAL))
    return draw_lines(lines)


def _name(path: str) -> str:
    return _printable(os.path.basename(path))
