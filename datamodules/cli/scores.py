"""The scores that a model logs in evaluation, and which of them says that it got better."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from datamodules import collectives
from datamodules.batch import Batch
from datamodules.errors import SettingError, suggest
from datamodules.lightning.namespaces import Callback
from datamodules.settings import check_choice
from datamodules.world import World, strategy_world
from datamodules.writing.files import writing

SCORES_FILE, NOTED_FILE = "scores.json", "scores.txt"
NAN_ROWS = "rows with NaN"
"""The key under which a step returns those."""
_MODES = {
    "min": "loss error err mae mse rmse nll",
    "max": "accuracy acc top iou miou dice map ap auc auroc f1 r2 recall precision kappa psnr ssim",
}


def mode_of(name: str) -> str | None:
    """Whether a score is better at its "min" or "max", if its name tells."""
    words = set(re.split(r"[\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z\d])", " ", name).lower()))
    modes = [mode for mode, known in _MODES.items() if words & set(known.split())]
    return modes[0] if modes else None  # an IoU loss is a loss


def counted(scores: dict[str, Any]) -> dict[str, float]:
    """The first, and those of the others that had something to count, as `mAP_large` may not."""
    return {name: float(value) for at, (name, value) in enumerate(scores.items()) if not at or not math.isnan(value)}


class Scores(Callback):
    """Prints and saves the latest scores. It does so in the training process, which under `ddp_spawn` is a child."""

    def __init__(self, folder: Path, monitor: str | None = None, mode: str | None = None, note: str = "") -> None:
        check_choice("monitor_mode", mode, (None, *_MODES))
        if monitor and not (mode := mode or mode_of(monitor)):
            raise SettingError(f"Is monitor={monitor} better low or high? Set monitor_mode=min or monitor_mode=max.")
        self.monitor, self.mode, self._folder, self._note = monitor, mode, folder, note
        self.latest: dict[str, float] = {}
        self._lost: list[tuple[str, int, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest = state_dict["latest"]

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if isinstance(batch, Batch) and batch.unread:
            self._lost.append(("unreadable files", dataloader_idx, batch.unread.indices))
        if isinstance(outputs, dict) and NAN_ROWS in outputs:
            self._lost.append(("NaN outputs", dataloader_idx, batch.indices.where(outputs[NAN_ROWS], -1)))

    on_test_batch_end = on_validation_batch_end

    def _count_lost(self, trainer: Any) -> dict[str, int]:
        """The samples of all ranks that had no answer, by the cause."""
        own = {(cause, at, row) for cause, at, rows in self._lost for row in rows.tolist() if row >= 0}
        self._lost, world = [], strategy_world(trainer.strategy) or World()
        return dict(sorted(Counter(cause for cause, *_ in set().union(*collectives.gather(own, world))).items()))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # `callback_metrics` would also hold those of training.
        scores = {name: float(value) for name, value in trainer._results.metrics(False)["callback"].items()}
        lost = self._count_lost(trainer)
        if trainer.sanity_checking:
            return
        if self.monitor is None:
            self.monitor = next((name for name in scores if self.mode or mode_of(name)), None)
            self.mode = self.mode or mode_of(self.monitor or "")
        elif scores and self.monitor not in scores:
            hint = suggest(self.monitor, scores) or f" It logs {', '.join(scores)}."
            raise SettingError(f"monitor={self.monitor} is not a score that validation logs.{hint}")
        self.latest = dict(sorted(scores.items(), key=lambda score: score[0] != self.monitor)) | (
            lost if scores else {}
        )

    on_test_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.is_global_zero and self.latest and stage != "predict":
            self.report()

    def report(self) -> None:
        lines = [f"{name}: {value:{'.4g' if abs(value) < 1000 else '.0f'}}" for name, value in self.latest.items()]
        print("\n".join([self._note, *lines]).strip(), flush=True)
        with writing(self._folder / SCORES_FILE) as file:
            json.dump(self.latest, file, indent=2)
        if self._note:
            with writing(self._folder / NOTED_FILE) as file:
                print(self._note, *lines, sep="\n", file=file)
