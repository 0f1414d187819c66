"""Class balance, and a sampler's schedule."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from datamodules.errors import SettingError
from datamodules.previews.drawing import AS_TEXT, NotebookFigure
from datamodules.samplers.feeds import Feed, TrainingFeed
from datamodules.samplers.plan import Plan
from datamodules.samples.table import Samples
from datamodules.settings import check_count

_MOST_NAMED = 40


def draw_classes(tables: dict[str, Samples], make_feed: Callable[[], Feed], noun: str) -> Figure:
    if numbers := {split: table.values for split, table in tables.items() if table.values is not None}:
        return _draw_values(numbers, next(iter(tables.values())).value_names, noun)
    counts = {split: table.label_counts() for split, table in tables.items() if len(table.used_labels())}
    if not counts:
        raise SettingError("There are no labels to count: the data is unlabelled, or a stream.")
    if "train" in counts:
        plan = _plan(make_feed())
        drawn = tables["train"].labels[np.concatenate([plan.step(0, at).indices for at in range(len(plan))])]
        counts["one epoch"] = np.bincount(drawn[drawn >= 0], minlength=len(counts["train"]))
    names = max((table.names for table in tables.values()), key=len)
    counts = {label: np.pad(values, (0, len(names) - len(values))) for label, values in counts.items()}
    order = np.argsort(-next(iter(counts.values())), kind="stable")
    figure = NotebookFigure(9, 3.6)
    axes, width = figure.subplots(), 0.8 / len(counts)
    for at, (label, values) in enumerate(counts.items()):
        if len(names) > _MOST_NAMED:
            axes.plot(values[order], label=label, drawstyle="steps-mid", linewidth=1)
        else:
            axes.bar(np.arange(len(names)) - 0.4 + (at + 0.5) * width, values[order], width, label=label)
    if len(names) > _MOST_NAMED:
        axes.set_xlabel("classes, largest first")
    else:
        axes.set_xticks(range(len(names)), [names[at][:24] for at in order], rotation=40, ha="right", **AS_TEXT)
    axes.set(ylabel=noun, ylim=0)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _draw_values(values: dict[str, np.ndarray], names: Sequence[str], noun: str) -> Figure:
    """A histogram for each of the first few columns."""
    count = min(max(len(names), 1), 6)
    figure = NotebookFigure(9, 1 + 2 * count)
    for at, axes in enumerate(figure.subplots(count, squeeze=False).flat):
        columns = {split: each if each.ndim == 1 else each[:, at] for split, each in values.items()}
        known = {split: each[np.isfinite(each)] for split, each in columns.items()}
        axes.hist(list(known.values()), 30, label=list(known))
        axes.set_xlabel(names[at] if names else "value", **AS_TEXT)
        axes.set_ylabel(noun)
    figure.axes[0].legend(frameon=False)
    return figure


def draw_schedule(feed: Feed, epochs: int, *, video: bool) -> Figure:
    check_count("epochs", epochs)
    plan = _plan(feed)
    steps = (plan.step(epoch, at) for epoch in range(epochs) for at in range(len(plan)))
    values = np.array([(step.shape.size[0], len(step.indices), step.shape.frames) for step in steps])
    titles = ["height in pixels", "global batch size", "frames"][: 2 + video]
    figure = NotebookFigure(9, 1.9 * len(titles))
    for axes, title, column in zip(figure.subplots(len(titles), sharex=True), titles, values.T):
        axes.plot(column, ".", markersize=5 if len(column) < 500 else 1)
        axes.set(ylabel=title, ylim=(0, column.max() * 1.1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for epoch in range(1, epochs):
            axes.axvline(epoch * len(plan) - 0.5, color="0.8", linewidth=1)
    axes.set_xlabel("step (lines part the epochs)")
    return figure


def _plan(feed: Feed) -> Plan:
    if not isinstance(feed, TrainingFeed):
        raise SettingError("A stream has no schedule: its order is its own.")
    return feed.plan
