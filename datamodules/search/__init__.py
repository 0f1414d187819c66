"""Exact search among embeddings, and the refinements that `search`, `score` and `show_results` take as `refine`."""

from datamodules.search.refinements import DatabaseAugmentation, QueryExpansion, Whitening
from datamodules.search.reranking import Reranking

__all__ = ["DatabaseAugmentation", "QueryExpansion", "Reranking", "Whitening"]
