"""`datamodules preview`."""

from typing import Any

import torch
from matplotlib.figure import Figure
from omegaconf import DictConfig

from datamodules.cli.checkpoints import recall, recalled_data, restore
from datamodules.cli.outputs import output_path
from datamodules.errors import SettingError
from datamodules.search.refining import as_steps
from datamodules.settings import check_choice
from datamodules.tasks.retrieval import RetrievalDataModule
from datamodules.writing.files import writing


def run(config: DictConfig) -> None:
    """Draw a batch, or plot=classes, plot=schedule or, for retrieval, plot=results."""
    check_choice("plot", config.plot, (None, "batch", "classes", "schedule", "results"))
    dm = recalled_data(config, recall(config))
    can_rank = isinstance(dm, RetrievalDataModule) and (config.ckpt_path or config.model.get("pretrained"))
    plot = config.plot or ("results" if can_rank else "batch")
    path = output_path(config, f"{plot}.png", (".png", ".jpg", ".pdf", ".svg"))
    print(dm.summary())
    if plot == "results" and not can_rank:
        raise SettingError("plot=results needs datamodule=retrieval, and ckpt_path=FILE or model.pretrained=true.")
    if isinstance(dm, RetrievalDataModule) and plot == "results":
        figure = _ranked(dm, restore(config)[1], as_steps(config.refine))
    else:
        figure = (
            dm.show_batch(config.split)
            if plot == "batch"
            else dm.plot_classes()
            if plot == "classes"
            else dm.plot_schedule()
        )
    with writing(path, "wb") as file:
        figure.savefig(file, format=path.suffix[1:].lower())
    print(f"Wrote {path}")


def _ranked(dm: RetrievalDataModule, model: torch.nn.Module, refine: Any) -> Figure:
    dm.device = dm.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return dm.show_results(*dm.split_roles(dm.embed_split(model.to(dm.device), "test")), refine=refine)
