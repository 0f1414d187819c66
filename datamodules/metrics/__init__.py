"""Metrics that ignore padding, combine a video's views and count each sample once on any number of devices."""

from datamodules.metrics.accuracy import Accuracy, VideoAccuracy
from datamodules.metrics.average_precision import MeanAveragePrecision
from datamodules.metrics.overlap import MeanIoU
from datamodules.metrics.predictions import Predictions
from datamodules.metrics.retrieval import RetrievalScores

__all__ = ["Accuracy", "MeanAveragePrecision", "MeanIoU", "Predictions", "RetrievalScores", "VideoAccuracy"]
