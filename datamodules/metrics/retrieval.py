"""Retrieval scores as a torchmetrics metric."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from datamodules import collectives
from datamodules.batch import Batch
from datamodules.errors import DataError
from datamodules.metrics.predictions import combine_list
from datamodules.metrics.ranking import Distractors, Scoring
from datamodules.world import World


def answers(embeddings: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """A batch's indices and rows, without padding, and with NaN for each file that could not be read."""
    unread = batch.indices.new_tensor(batch.unread.indices if batch.unread else [])
    blanks = embeddings.new_full((len(unread), *embeddings.shape[1:]), torch.nan)
    return torch.cat([batch.indices[batch.valid], unread]), torch.cat([embeddings[batch.valid], blanks])


def in_file_order(steps: Iterable[tuple[Tensor, Tensor]], world: World) -> tuple[Tensor, Tensor]:
    """From this rank's `answers`, those of all ranks. The rows stay on their device."""
    indices, rows = map(torch.cat, zip(*steps))
    shares = collectives.gather((indices.cpu(), rows.cpu() if world.processes > 1 else rows), world)
    distinct = torch.cat([at for at, _ in shares]).unique()
    ordered = rows.new_empty(len(distinct), *rows.shape[1:])
    for at, share in shares:
        ordered[torch.searchsorted(distinct, at)] = share.to(ordered.device)
    return distinct, ordered


class RetrievalScores(Metric):
    """Gathers embeddings from all devices and scores them. `RetrievalDataModule.metric()` makes one.

    Unreadable files and embeddings with NaN count as wrong. If only some images were seen, as in Lightning's sanity
    check, it scores those, without refinements or distractors, and gives NaN if none can match.

    Example:
        def validation_step(self, batch, index):
            self.scores.update(self(batch.inputs), batch)

        def on_validation_epoch_end(self):
            self.log_dict(self.scores.compute())
            self.scores.reset()
    """

    full_state_update = False
    indices: list[Tensor]
    outputs: list[Tensor]

    def __init__(
        self,
        scoring: Scoring,
        is_query: np.ndarray,
        is_gallery: np.ndarray,
        find_world: Callable[[], World],
        make_distractors: Callable[[], Distractors | None] | None = None,
    ) -> None:
        super().__init__(sync_on_compute=False)  # torchmetrics would ask every process, on whatever device the rows are
        self._scoring, self._roles = scoring, (is_query, is_gallery)
        self._find_world, self._make_distractors = find_world, make_distractors
        self.add_state("indices", [], dist_reduce_fx="cat")
        self.add_state("outputs", [], dist_reduce_fx="cat")

    def update(self, outputs: Tensor | list[Tensor], batch: Batch) -> None:
        """Add one embedding for each row of the batch, or a list of those for `eval_views`, which are averaged."""
        indices, rows = answers(combine_list(outputs, "mean").detach().float(), batch)
        self.indices.append(indices)
        self.outputs.append(rows)

    def compute(self) -> dict[str, Tensor]:
        if not self.indices:
            raise DataError("There are no embeddings to score. Call `update` with each batch first.")
        indices, embeddings = in_file_order(zip(self.indices, self.outputs), self._find_world())
        seen = np.zeros(len(self._roles[0]), bool)
        seen[indices.numpy()] = True
        query, gallery = (
            embeddings if role.all() else embeddings[torch.from_numpy(role[seen])] for role in self._roles
        )
        if seen.all():
            scores = self._scoring.score(query, gallery, self._make_distractors() if self._make_distractors else None)
        else:
            scores = self._scoring.among(*(seen[role] for role in self._roles)).score(query, gallery)
        return {name: torch.tensor(value, dtype=torch.float32, device=self.device) for name, value in scores.items()}
