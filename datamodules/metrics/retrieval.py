"""Retrieval scores as a torchmetrics metric."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from datamodules.metrics.predictions import Predictions
from datamodules.metrics.ranking import Distractors, Scoring


class RetrievalScores(Predictions):
    """Gathers embeddings from all devices and scores them. `RetrievalDataModule.metric()` makes one.

    If only some images were seen, as in Lightning's sanity check, it scores those, without refinements or
    distractors, and gives NaN if none can match.

    Example:
        def validation_step(self, batch, index):
            self.scores.update(self(batch.inputs), batch)

        def on_validation_epoch_end(self):
            self.log_dict(self.scores.compute())
            self.scores.reset()
    """

    def __init__(
        self,
        scoring: Scoring,
        is_query: np.ndarray,
        is_gallery: np.ndarray,
        make_distractors: Callable[[], Distractors] | None = None,
    ) -> None:
        super().__init__()
        self._scoring, self._roles = scoring, (is_query, is_gallery)
        self._make_distractors = make_distractors

    def compute(self) -> dict[str, Tensor]:
        indices, embeddings = self.gathered()
        seen = np.zeros(len(self._roles[0]), bool)
        seen[indices.cpu().numpy()] = True
        query, gallery = (
            embeddings if role.all() else embeddings[torch.from_numpy(role[seen])] for role in self._roles
        )
        if seen.all():
            scores = self._scoring.score(query, gallery, self._make_distractors() if self._make_distractors else None)
        else:
            scores = self._scoring.among(*(seen[role] for role in self._roles)).score(query, gallery)
        return {name: torch.tensor(value, device=self.device) for name, value in scores.items()}
