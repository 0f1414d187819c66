"""Metric learning, landmark retrieval and re-identification."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from datamodules.augment.view_steps import ViewSteps
from datamodules.batch import Batch
from datamodules.discovery.layouts.retrieval import LAYOUTS
from datamodules.discovery.name_patterns import check_camera_pattern
from datamodules.errors import DataModulesError, SettingError
from datamodules.fields.base import Field
from datamodules.fields.image import Image
from datamodules.fields.labels import Camera
from datamodules.loading.loader import EvaluationLoader
from datamodules.metrics.protocols import PROTOCOLS, Unjudged, are_same_images, protocol_for
from datamodules.metrics.ranking import (
    AVERAGES,
    MEASURES,
    Distractors,
    Scoring,
    checked,
    describe,
    usual_average,
    usual_measures,
)
from datamodules.metrics.retrieval import RetrievalScores
from datamodules.previews.summaries import Rows
from datamodules.samplers.balanced import BalancedSampler
from datamodules.samplers.base import Sampler
from datamodules.samples.distractors import check_distractors
from datamodules.samples.holding_out.division import Division
from datamodules.samples.queries import ROLES, scored_tables, split_by_flags
from datamodules.samples.request import Request
from datamodules.samples.table import Samples, Splits
from datamodules.search.exact import DISTANCES
from datamodules.search.refining import as_steps, compare, name_of
from datamodules.settings import check_choice, check_count, check_number, settings
from datamodules.tasks import embedding
from datamodules.tasks.base import DataModule
from datamodules.tasks.embedding import COMBINES, Model
from datamodules.tasks.negatives import as_negatives, check_balanced, nearest_of_other_classes, use_from_next_epoch
from datamodules.tasks.options import SPLITS, for_split

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@settings
class RetrievalDataModule(DataModule):
    """Batches of P classes by K samples for training, and queries against a gallery for scores and search.

    Takes the shared settings too. `data` may also have the splits "query" and "gallery"; without them, each image of
    the test split (else the validation split, else all the data) queries all the others.

    Args:
        val_split_by: "class" holds out whole classes, in `folds` too. "sample" holds out a share of each.
        camera_pattern: A regular expression that finds each image's camera in its path, in a group called `camera`,
            and perhaps its label, in one called `person`. The usual benchmarks' names need none.
        distractors: A folder, list or archive of images that match no query, such as revisited Oxford's million.
            They are the split "distractors", and test scores rank them with the gallery.
        eval_views: Steps that make each evaluation image's views, such as ["box", "shorter_side:256", "ten_crop"],
            or your own functions of a Pillow image. With more than one view, inputs are a list. `augment`'s centre
            crop by default.
        combine: How `embed` joins an image's views: "sum", "mean", "max", "gem" or "concat".
        gem_power: The power of the generalised mean that "gem" takes.
        normalize_views: `embed` scales each view's embedding to length 1 before it joins them, and the result too.
        protocol: "class", "reid", "oxford", or the revisited "easy", "medium" or "hard". By default, what the data
            calls for: ground-truth files mean "oxford" or "medium", and cameras mean "reid".
        average_precision: "mean" precision at the hits, or "trapezoid". By default the protocol's custom.
        recall_at: The ranks for Recall@k and mP@k.
        distance: "cosine" or "euclidean".

    Example:
        dm = RetrievalDataModule("products/", batch_size=128, val_split=0.2)
        query, gallery = dm.embed_split(model, "query"), dm.embed_split(model, "gallery")
        dm.score(query, gallery)["mAP"]
    """

    val_split_by: str = "class"
    camera_pattern: str | None = None
    distractors: Any = None
    eval_views: Sequence[str | Callable[[Any], Any]] | None = None
    combine: str = "sum"
    gem_power: float = 3.0
    normalize_views: bool = False
    protocol: str | None = None
    average_precision: str | None = None
    recall_at: Sequence[int] = (1, 2, 4, 5, 8, 10)
    distance: str = "cosine"

    open_classes = True

    def check_settings(self) -> None:
        check_camera_pattern(self.camera_pattern)
        super().check_settings()
        check_choice("val_split_by", self.val_split_by, ("class", "sample"))
        check_choice("combine", self.combine, COMBINES)
        check_number("gem_power", self.gem_power, 1, 100)
        check_choice("normalize_views", self.normalize_views, (False, True))
        check_choice("protocol", self.protocol, (None, *PROTOCOLS))
        check_choice("average_precision", self.average_precision, (None, *AVERAGES))
        check_choice("distance", self.distance, DISTANCES)
        for rank in self.recall_at:
            check_count("recall_at", rank)
        if self.eval_views and for_split(self.transform, "test") is not None:
            raise SettingError("`eval_views` and `transform` both prepare evaluation images. Give one.")
        if self.camera_pattern is not None and "camera" in (self.columns or {}):
            raise SettingError("`camera_pattern` and columns['camera'] both say where the cameras are. Give one.")

    def query_dataloader(self) -> EvaluationLoader:
        """The queries, in the order of `dm.paths("query")`."""
        return self.evaluation_loaders("query")

    def gallery_dataloader(self) -> EvaluationLoader:
        """The gallery, in the order of `dm.paths("gallery")`."""
        return self.evaluation_loaders("gallery")

    # Embedding

    def embed(self, model: Model, batch: Batch) -> Tensor:
        """Run `model` on each of the batch's views, and combine the results into one row for each image."""
        outputs = [model(view) for view in (batch.inputs if isinstance(batch.inputs, list) else [batch.inputs])]
        return embedding.combined(outputs, self.combine, self.gem_power, normalize=self.normalize_views)

    def embed_split(self, model: Model, split: str = "gallery", *, trainer: Any = None) -> Tensor:
        """`[N, D]` float32 embeddings, one for each of `dm.paths(split)`, without augmentation or gradients.

        Where several ranks are running, call it on each: they share the work, and each gets all rows. A bad file
        gives a row of NaN, which `search` never finds and `score` counts as wrong.

        Args:
            model: A module or one of its methods, which runs in evaluation mode on the module's device, or any
                function of a batch of images, which runs as it is.
            split: Any split.
            trainer: A Trainer that is to start the devices and run the model on them. The result is then on the CPU.
        """
        if trainer is None:
            return embedding.gathered(self, model, split)
        return torch.from_numpy(self.predict(model, trainer, split=split, outputs="features").outputs)

    def split_roles(self, embeddings: Tensor, split: str = "test") -> tuple[Tensor, Tensor]:
        """The queries' rows and the gallery's, of the embeddings of a whole "val" or "test" split."""
        query, gallery = (torch.from_numpy(self.read_catalog().table(split).column(role)) for role in ROLES)
        return embeddings[query], embeddings[gallery]

    # Scores

    def score(
        self,
        query_embeddings: Any,
        gallery_embeddings: Any = None,
        *,
        measures: Sequence[str] | None = None,
        refine: Any = (),
        distractors: Any = None,
    ) -> dict[str, float]:
        """Rank the gallery for each query, and average over the queries that have a match to find.

        Args:
            query_embeddings: One row for each of `dm.paths("query")`.
            gallery_embeddings: One row for each of `dm.paths("gallery")`. May be left out if those are the queries.
            measures: Any of "mAP", "recall", "MAP@R", "mINP" and "mP". By default the first three, and those that
                are customary for the protocol. Leaving out "mAP" and "mINP" is faster on a large gallery.
            refine: As for `search`.
            distractors: The model, which then embeds the `distractors` setting's images on all ranks, or their
                `[N, D]` embeddings, or an iterable of parts of those. They are never all in memory.

        Returns:
            "mAP", "recall@k" and "MAP@R" as fractions, and the number of "unmatched_queries" that were left out.
            "reid" adds "mINP", and "mAP_mean" or "mAP_trapezoid" for the other average precision. Oxford and Paris
            add "mP@k", and revisited ground truth repeats it and "mAP" with "_easy", "_medium" and "_hard".
            Rows with NaN count as wrong, and add "unanswered_queries" and "unanswered_gallery".
        """
        self.checkpoint_memory.check_embedded("test")
        scoring = self._scoring("test", measures, refine)
        return scoring.score(query_embeddings, gallery_embeddings, self._distractors(distractors, "distractors"))

    def metric(
        self, split: str = "val", *, measures: Sequence[str] | None = None, refine: Any = (), model: Model | None = None
    ) -> RetrievalScores:
        """A torchmetrics metric that gathers and scores the "val" or "test" loader's embeddings from all devices.

        With the `distractors` setting, the "test" metric needs the `model`, which embeds them in `compute()`.
        Without a validation split, a fit does not validate, and this is the "test" metric.
        """
        check_choice("split", split, ("val", "test"))
        catalog, more = self.read_catalog(), None
        if "distractors" in catalog and (split == "test" or "val" not in catalog):
            more = functools.partial(self._distractors, model, "model")
            if split == "test":
                more()  # so that a missing model shows before the pass
        table = catalog.table(split := split if split in catalog else "test")
        (is_query, is_gallery), world = map(table.column, ROLES), functools.partial(embedding.sharing_world, self)
        return RetrievalScores(self._scoring(split, measures, refine), is_query, is_gallery, world, more)

    def describe_scores(self, split: str = "test", *, refine: Any = ()) -> str:
        """One line to keep with the "val" or "test" scores: the protocol, average precision and all else they mean."""
        check_choice("split", split, ("val", "test"))
        catalog = self.read_catalog()
        parts = [describe(self._given_protocol(), self.average_precision, self.distance, *self._roles(split))]
        if "val" in catalog and are_same_images(catalog.table("val"), catalog.table("test")):
            parts.append("the validation set is also the test set")
        if "distractors" in catalog:
            parts.append(f"{len(catalog.table('distractors')):,} distractors" if split == "test" else "no distractors")
        if steps := as_steps(refine):
            parts.append(f"refine=[{', '.join(map(name_of, steps))}]")
        return ", ".join(parts)

    def summary_rows(self) -> Rows:
        rows, texts = super().summary_rows(), {}
        for split in filter(self.read_catalog().__contains__, ("val", "test")):
            try:
                texts[split] = self.describe_scores(split)
            except DataModulesError as error:  # training may still be of use
                texts[split] = f"none. {error}"
        if len(set(texts.values())) == 1:
            return [*rows, ("scores", texts["test"])]
        return rows + [("scores", f"{split}: {text}") for split, text in texts.items()]

    def _given_protocol(self) -> str | None:
        return self.protocol or (None if self.camera_pattern is None else "reid")

    def _roles(self, split: str) -> Iterator[Samples]:
        table = self.read_catalog().table(split)
        return (table.take(table.column(role)) for role in ROLES)

    def _scoring(self, split: str, measures: Sequence[str] | None = None, refine: Any = ()) -> Scoring:
        measures = [measures] if isinstance(measures, str) else measures
        for measure in measures or ():
            check_choice("measures", measure, MEASURES)
        protocol = protocol_for(self._given_protocol(), *self._roles(split))
        average = self.average_precision or usual_average(protocol.name)
        chosen = usual_measures(protocol.name) if measures is None else tuple(measures)
        return Scoring(protocol, average, tuple(self.recall_at), self.distance, chosen, as_steps(refine))

    def _distractors(self, given: Any, argument: str) -> Distractors | None:
        count = len(self.paths("distractors")) if "distractors" in self.read_catalog() else None
        if given is None and count is not None:
            raise SettingError(
                f"The scores must rank the {count:,} `distractors`. Pass {argument}=model to embed them."
            )
        if callable(given) and count is None:
            raise SettingError(
                "A model was given for the distractors, but no images. Set `distractors` to their folder."
            )
        if given is None or callable(given):
            return None if given is None else embedding.streamed(self, given)
        if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable):
            raise SettingError(f"distractors={given!r} must be a model or embeddings. Files go in the setting.")
        return embedding.stored(given, count)

    # Search

    def search(self, query: Any, gallery: Any = None, top: int = 10, *, refine: Any = ()) -> tuple[Tensor, Tensor]:
        """Find each query's nearest gallery images. It is exact, and works in parts on the embeddings' device.

        It uses no labels, so the queries may be any images, and nothing is removed as it is for scores.

        Args:
            query: `[Q, D]` embeddings, as a tensor or an array.
            gallery: `[G, D]` embeddings, which may be mapped from a file. Left out, each query searches the others.
            top: Results for each query.
            refine: One or several of the objects in `datamodules.search`, which run in order, or your own functions
                from `(query, gallery)` to `(query, gallery)`.

        Returns:
            `(scores, positions)`, each `[Q, top]`, best first, with ties in gallery order. A score is the cosine
            similarity, or the negated Euclidean distance, or after re-ranking 1 less its distance.
            A row with NaN finds nothing and is never found. An empty place has the position -1.
        """
        check_count("top", top)
        comparison = compare(query, query if gallery is None else gallery, self.distance, refine)
        if top > (most := comparison.gallery - (gallery is None)):
            raise SettingError(f"top={top} asks for more than the {most} images that a query can find. Lower it.")
        each = torch.arange(comparison.gallery) if gallery is None else None
        return comparison.nearest(top, None if each is None else (each, each))

    def distances(self, query: Any, gallery: Any = None, *, refine: Any = ()) -> Tensor:
        """The `[Q, G]` matrix of the distances that `search` ranks by. For "cosine" that is 1 less the similarity."""
        return compare(query, query if gallery is None else gallery, self.distance, refine).distances()

    def paths_at(self, positions: Any, split: str = "gallery") -> Any:
        """The files at the positions that `search` gave, as nested lists of the same shape. None stands for -1."""
        positions, paths = torch.as_tensor(positions).cpu().numpy(), self.paths(split)
        if positions.dtype.kind not in "iu" or ((positions < -1) | (positions >= len(paths))).any():
            raise SettingError(
                f"positions must be whole numbers below the {split} split's {len(paths):,} files. "
                "Give the second result of `search`, and the split whose embeddings were searched."
            )
        found = [None if at < 0 else paths[at] for at in positions.ravel().tolist()]
        return np.array(found, object).reshape(positions.shape).tolist()

    def show_results(
        self,
        query_embeddings: Any,
        gallery_embeddings: Any = None,
        *,
        queries: int | Sequence[int] = 5,
        top: int = 8,
        refine: Any = (),
    ) -> "Figure":
        """Draw some queries, each beside its nearest gallery images, with hits and misses marked.

        Args:
            query_embeddings: As for `score`.
            gallery_embeddings: As for `score`.
            queries: How many, evenly spaced, or their positions.
            top: Results for each.
            refine: As for `search`.
        """
        from datamodules.previews.rankings import draw_rankings

        pipelines = {role: self.planner.make_pipeline(role, training=False) for role in ROLES}
        (query, gallery), shape = self._roles("test"), self.make_shape(training=False)
        if query.has_target.any() or "truth" in query.columns:
            scoring = self._scoring("test", refine=refine)
        else:
            scoring = Scoring(Unjudged(len(query), len(gallery)), "mean", (), self.distance, (), as_steps(refine))
        return draw_rankings(scoring, pipelines, shape, query_embeddings, gallery_embeddings, queries, top)

    # Hard negatives

    def mine_hard_negatives(self, model: Any, top: int = 10) -> Tensor:
        """Find each training image's nearest images of other classes, and pass them to `set_hard_negatives`.

        Call it on every rank.

        Args:
            model: As for `embed_split`, or the embeddings of `dm.paths("train")`.
            top: Negatives for each image.

        Returns:
            Their `[N, top]` positions in `dm.paths("train")`, nearest first, with -1 where there are too few.
        """
        check_count("top", top)
        check_balanced(self.make_sampler())
        labels = torch.tensor(self.read_catalog().table("train").first_labels)
        rows = checked(self.embed_split(model, "train") if callable(model) else model, "train", len(labels))
        self.set_hard_negatives(negatives := nearest_of_other_classes(rows, labels, self.distance, top))
        return negatives

    def set_hard_negatives(self, negatives: Any) -> None:
        """Build every second class group around a mined negative of the group before it, from the next epoch on.

        Call it with the same value on every rank. It is saved in checkpoints.

        Args:
            negatives: `[N, M]`: for each of `dm.paths("train")`, positions of samples that it is confused with,
                or -1. None stops mining.
        """
        check_balanced(self.make_sampler())
        use_from_next_epoch(self, None if negatives is None else as_negatives(negatives, len(self.paths("train"))))

    def mining_dataloader(self) -> EvaluationLoader:
        """The training images in order and without augmentation, for mining negatives from their embeddings."""
        return self.evaluation_loader("train")

    # The data

    def make_request(self) -> Request:
        splits = (*SPLITS, *ROLES)
        return replace(super().make_request(), splits=splits, layouts=LAYOUTS, camera_pattern=self.camera_pattern)

    def arrange_splits(self, splits: Splits) -> Splits:
        if any(table.stream is not None for sets in splits.values() for table in sets.values()):
            raise SettingError(
                "Retrieval needs to know every label ahead. Give a map-style dataset, not an iterable one."
            )
        splits = super().arrange_splits(split_by_flags(splits))
        if not (arranged := scored_tables(splits)):
            return splits
        test = arranged["test"]
        if self.camera_pattern is not None and not (test.column("camera") >= 0).any():
            raise SettingError(f"camera_pattern={self.camera_pattern!r} finds nothing in {test.key(0)}. Correct it.")
        if self.distractors is not None:
            arranged["distractors"] = self._read_distractors()
            check_distractors(arranged["distractors"], arranged["gallery"])
        return splits | {split: {split: table} for split, table in arranged.items()}

    def _read_distractors(self) -> Samples:
        shared = {name: getattr(self, name) for name in ("exclude", "storage_options", "cache_dir")}
        return DataModule({"predict": self.distractors}, target="none", **shared).read_catalog().table("predict")

    def takes_step(self, split: str, chosen: tuple[str, ...]) -> bool:
        # Distractors must be prepared as the images are that they compete with.
        return split in chosen or (split == "distractors" and not {"gallery", "test"}.isdisjoint(chosen))

    def make_division(self) -> Division:
        return replace(super().make_division(), whole_classes=self.val_split_by == "class")

    def make_sampler(self) -> Sampler:
        return BalancedSampler() if self.sampler is None else super().make_sampler()

    def make_fields(self) -> dict[str, Field]:
        steps = ViewSteps.parse(self.eval_views) if self.eval_views else None
        return super().make_fields() | {"inputs": Image(steps=steps), "cameras": Camera()}
