import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import QUICK, saved, scores
from PIL import Image

import datamodules as d
import kit
from datamodules import compiled


def test_check_finds_faults_and_writes_exclusions(run, images):
    shutil.copytree(images, "data")
    assert "No faults" in run("check", "datamodule.data=data")
    Path("data/train/ant/0.jpg").write_text("no")
    shutil.copy("data/val/bee/0.jpg", "data/train/bee/leak.jpg")
    shutil.copy("data/train/cat/0.jpg", "data/train/dog/twin.jpg")
    shutil.rmtree("data/val/dog")
    output = run("check", "datamodule.data=data", "output=bad.txt", fails=True)
    assert "Missing from val: dog" in output and re.search(r"bee +9 +3", output)
    assert Path("bad.txt").read_text().split() == [
        str(Path("data/train", name).absolute()) for name in ("ant/0.jpg", "bee/leak.jpg", "cat/0.jpg", "dog/twin.jpg")
    ]
    assert "No faults" in run("check", "datamodule.data=data", "datamodule.exclude=bad.txt")


def test_the_commands_that_serve_captions_and_those_that_say_they_cannot(run, media):
    shutil.copytree(media / "captioned", "data")
    os.remove("data/val/bee/1.txt")
    task = "datamodule=image_text", "datamodule.data=data", "datamodule.num_workers=0"
    assert "caption: {column: txt, as: lines}" in run("describe", *task)
    assert "val/bee/1.jpg: it has no caption" in run("check", *task, "output=bad.txt", fails=True)
    run("preview", *task, "datamodule.batch_size=2", "output=batch.png")
    assert Image.open("batch.png").width > 100
    for command in ("train", "evaluate", "predict", "search"):
        assert "no model and no scores for datamodule=image_text" in run(command, *task, fails=True)


def test_any_name_survives_from_check_to_exclude(run):
    kit.save("data/ant/sound.jpg")
    for name in ("a\nb", "a\rb", "a\\b", " a\u2028", os.fsdecode(b"\xff"), '"a"'):
        Path(f"data/ant/{name}.jpg").write_text("no")
    assert "6 faults" in run("check", "datamodule.data=data", "output=bad.txt", fails=True)
    dm = d.ClassificationDataModule("data", exclude="bad.txt")
    assert kit.listed(dm, "train") == [("data/ant/sound.jpg", "ant")]


def test_a_registered_dataset_takes_arguments_from_the_command_line(run, images):
    Path("split_data.py").write_text(
        f"import datamodules\ndatamodules.register_dataset('split')(lambda name: {str(images)!r} + '/' + name)"
    )
    output = run("check", "imports=[split_data]", "datamodule.data={split:{name:val}}")
    assert re.search(r"dog +2\n", output)


def test_a_signed_url_needs_no_quotes_and_stays_out_of_a_crash_report(run):
    Path("faulty_data.py").write_text(
        "import datamodules\ndatamodules.register_dataset('faulty')(lambda: {}['no such key'])"
    )
    signed = "datamodule.root=http://127.0.0.1/photos?Expires=1&Signature=a-secret%3D"
    output = run("check", "imports=[faulty_data]", "datamodule.data=faulty", signed, fails=True)
    assert "KeyError: 'no such key'" in output and "a-secret" not in output


def test_check_reports_missing_files(run):
    kit.save("a.jpg")
    Path("list.txt").write_text("a.jpg x\nb.jpg x\n")
    assert "b.jpg: it is missing" in run("check", "datamodule.data=list.txt", "output=bad.txt", fails=True)
    assert len(d.ClassificationDataModule("list.txt", exclude="bad.txt").paths("train")) == 1
    assert "own files" in run("check", "datamodule.data=list.txt", "output=list.txt", fails=True)


def test_cache_fills_shows_and_clears(run, images):
    where = f"datamodule.data={images}", "datamodule.cache_dir=cache"
    assert "29 files" in run("cache", *where, "datamodule.cache=compact")
    ahead, during = (
        d.ClassificationDataModule(images, batch_size=4, num_workers=0, cache="compact", cache_dir=folder)
        for folder in ("cache", "other")
    )
    assert kit.epoch(ahead.train_dataloader()) == kit.epoch(during.train_dataloader())
    assert "40 files" in run("cache", *where, "datamodule.cache=raw")
    Path("cache/mine.txt").touch()
    assert run("cache", "show", where[1]).count(str(images)) == 2
    run("cache", "clear", *where)
    assert {path.name for path in Path("cache").iterdir()} == {"mine.txt", "indexes"}
    kit.touch(Path("cache"), [f"indexes/{'0' * 32}.index"])
    assert "Indexes:" in run("cache", "show", where[1])
    run("cache", "clear", where[1])
    assert "Nothing is cached" in run("cache", "show", where[1]) and Path("cache/mine.txt").exists()


def test_bench_prints_overrides_that_work(run, images):
    output = run(
        "bench",
        f"datamodule.data={images}",
        "datamodule.batch_size=4",
        "datamodule.image_size=32",
        "model.name=test_resnet",
        "seconds=0.05",
    )
    stages = dict(re.findall(r"  (read|decode|augment|stack, normalise and mix)\D+([\d.]+)", output))
    assert len(stages) == 4 and all(float(time) > 0 for time in stages.values()) and "waiting for data" in output
    assert ("our C decoder" in output) == ("decode and resize, in C" in output) == (compiled.native is not None)
    assert float(re.search(r"main process spends ([\d.]+) ms", output)[1]) > 0
    assert d.from_config(["datamodule.data=x", *output.partition("Best: ")[2].split()]).num_workers >= 1


@pytest.mark.parametrize("plot", ["batch", "classes", "schedule"])
def test_preview_writes_a_picture(run, images, plot):
    run("preview", f"datamodule.data={images}", "datamodule.batch_size=4", f"plot={plot}", "output=a.png")
    assert len(Image.open("a.png").getcolors(2**24)) > 50


def test_deep_pixels_from_check_to_evaluation(run):
    rng = np.random.default_rng(0)
    for number in range(12):
        kit.save(f"grey/{'ab'[number % 2]}/{number}.png", rng.integers(0, 4096, (20, 20), np.uint16))
        Path(f"bands/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        np.save(f"bands/{'ab'[number % 2]}/{number}.npy", rng.integers(0, 4096, (20, 20, 5), np.uint16))
    assert re.search("12 of the files.*16 bits", run("check", "datamodule.data=grey"))
    data = "datamodule.data=bands", "datamodule.val_split=0.3", "datamodule.batch_size=4", *QUICK[2:]
    pixels, reader = "datamodule.pixels={channels:all,range:[0,4095]}", "+datamodule.pixels.reader=numpy.load"
    assert "12 files" in run("cache", *data, pixels, "datamodule.cache=raw", "datamodule.cache_dir=cache")
    views = "datamodule.views=[{size:32},{size:16}]", "datamodule.eval_views=[resize,two_flip]"
    run("train", *data, pixels, reader, *views, "model.name=test_vit", QUICK[1], "hydra.run.dir=run")
    assert saved("run")["state_dict"]["network.patch_embed.proj.weight"].shape[1] == 5
    evaluate = "evaluate", *data, "ckpt_path=run/checkpoints/best.ckpt", "hydra.run.dir=again"
    assert "holds no code" in run(*evaluate, fails=True)
    run(*evaluate, reader)
    assert scores("again") == scores("run")
    np.save("bands/b/odd.npy", np.ones((20, 20, 4), np.uint16))
    assert "odd.npy: it has 4 bands" in run("check", *data, pixels, fails=True)


def test_check_reads_the_distractors(run, images):
    shutil.copytree(images / "val/ant", "others")
    Path("others/0.jpg").write_text("no")
    output = run(
        "check", "datamodule=retrieval", f"datamodule.data={images}", "datamodule.distractors=others", fails=True
    )
    assert "1 fault:" in output and "others/0.jpg" in output
