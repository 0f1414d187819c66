import inspect
import re
import runpy

import datamodules
import kit

SHARED = {
    "Augment": "changes check_channels evaluation_view for_regression given jitter model_size share "
    "short_side_for steady_interpolation",
    "DataModule": "catalog_reader checkpoint_memory planner",
    "Loader": "count_planned device join planned",
    "Manifest": "objects of places",
    "Masking": "draw",
    "Mixup": "draw",
    "Pixels": "behind chosen count edition formats open plain scaled take",
    "PredictionTable": "answers has_scores pairs places scored scored_rows",
    "Sampler": "make_plan make_schedule make_stream reads_shards",
    "View": "erasures frames in_region moves ops region size",
    "Whitening": "fitted project",
}
"""Members that other modules use, and which therefore cannot have an underscore. They are not public."""
STATES = {"correct", "counts", "gathered", "indices", "logits", "settle", "total", "unanswered"}
"""What the metrics count in."""


def own_members(kind):
    """Those that our classes define, and no base from another library has."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("datamodules.")]
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    foreign = {name for each in kind.__mro__ if each not in ours for name in vars(each)}
    return {name for name in names - foreign if not name.startswith("_")}


def test_every_name_without_an_underscore_is_documented():
    reference = runpy.run_path(kit.REPOSITORY / "docs/make_api.py")["page"]()
    sections = dict(re.findall(r"^## (?:\w+\.)?(\w+)\n(.*?)(?=^## |\Z)", reference, re.M | re.S))
    pages = [page for page in kit.REPOSITORY.glob("docs/*.md") if page.stem not in ("api", "architecture")]
    manual = "".join(page.read_text() for page in pages)
    hidden = {}
    for module in (datamodules, datamodules.metrics, datamodules.search):
        for name in filter(lambda name: inspect.isclass(getattr(module, name)), module.__all__):
            family = [each.__name__ for each in getattr(module, name).__mro__]
            shown = set(re.findall(r"`(\w+)", "".join(sections.get(each, "") for each in family)))
            shown |= set(re.findall(r"(?:`|\b(?:dm|loader|batch|table|view)\.)(\w+)\b(?!\.)", manual))
            shown |= {word for each in family for word in SHARED.get(each, "").split()}
            shown |= STATES if module is datamodules.metrics else set()
            if missing := own_members(getattr(module, name)) - shown:
                hidden[name] = sorted(missing)
    assert not hidden, f"Give these a docstring or an underscore: {hidden}"
