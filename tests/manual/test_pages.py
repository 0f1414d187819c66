import re
import runpy
import shlex
import shutil
from functools import partial
from pathlib import Path

import packing
import pytest

import kit
from datamodules import synthetic
from datamodules.cli.config import compose_config
from datamodules.cli.main import COMMANDS

PAGES = [*sorted(kit.REPOSITORY.glob("*.md")), *sorted(kit.REPOSITORY.glob("docs/*.md"))]
GENERATED = {
    "products": partial(synthetic.products, per_class=4),
    "scenes": partial(synthetic.masks, count=40),
    "objects": partial(synthetic.objects, count=16),
    "captioned": partial(synthetic.captioned, shards=2, per_shard=8),
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, images, videos):
    code = "\n".join(blocks(page, "python"))
    shutil.copytree(images, "photos")
    shutil.copytree(videos, "clips")
    for folder in (folder for folder in GENERATED if f"{folder}/" in code):
        GENERATED[folder](folder)
    if "shards/" in code:
        packing.write_shards("shards", [8] * 5)
    rows = [f"{path.relative_to(images)},{path.parent.name}" for path in images.rglob("*.jpg")]
    Path("labels.csv").write_text("\n".join(["file,species", *rows]))
    files = sorted(Path("photos").rglob("*.jpg"))
    Path("faces.csv").write_text("\n".join(["file,eyes", *(f"{path},10 20 30 20" for path in files)]))
    training = sorted(Path("photos/train").rglob("*.jpg"))
    scans = (f"{path},{40.5 + at},{at % 7 / 2},{1 + at % 3},p{at // 2}" for at, path in enumerate(training))
    Path("scans.csv").write_text("\n".join(["file,age,volume,weight,patient", *scans]))
    Path("example.py").write_text(code)
    assert runpy.run_path("example.py")["dm"].summary()


def test_command_examples_compose():
    lines = [
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in re.findall(r"\bdatamodules ([a-z]+\b.*)", block)
    ]
    assert len(lines) > 10
    for words in (shlex.split(line, comments=True) for line in lines):
        assert words[0] in COMMANDS
        if "--multirun" not in words:
            compose_config([word for word in words if "=" in word])


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                    page.name
                )


def test_the_api_reference_is_current():
    maker = runpy.run_path(kit.REPOSITORY / "docs/make_api.py")
    assert maker["PAGE"].read_text() == maker["page"](), "Run: python docs/make_api.py"
