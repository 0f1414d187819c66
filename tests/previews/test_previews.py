from pathlib import Path

import numpy as np
import pytest
import torch

import datamodules as d
import kit
import painted


def titles(figure):
    return [axes.get_title() for axes in figure.axes if axes.images]


def test_a_batch_is_drawn_as_the_model_gets_it(images):
    options = {"batch_size": 4, "image_size": 16, "mixup": d.Mixup(), "num_workers": 0}
    batch = next(iter(d.ClassificationDataModule(images, normalize=False, **options).train_dataloader()))
    figure = d.ClassificationDataModule(images, **options).show_batch()
    drawn = np.stack([axes.images[0].get_array() for axes in figure.axes])
    assert np.abs(drawn - batch.inputs.permute(0, 2, 3, 1).numpy().astype(int)).max() <= 1
    weight, (own, other) = batch.mix_weights[0], (kit.CLASSES[label] for label in batch.labels[:2])
    assert titles(figure)[0] == f"{weight:.2f} {own}\n{1 - weight:.2f} {other}"


@pytest.mark.parametrize("axes", ["CTHW", "TCHW"])
def test_clips_are_filmstrips(videos, axes):
    figure = d.VideoDataModule(videos, num_frames=5, image_size=16, axes=axes).show_batch("val", limit=3)
    assert titles(figure) == ["ant"] * 3 and figure.axes[0].images[0].get_array().shape == (16, 80, 3)


def test_results_mark_hits_and_misses(images):
    dm = d.RetrievalDataModule(images, image_size=8)
    embeddings = torch.tensor([[1.0, angle] for angle in (0, 2, 9, 1, 3, 4, 5, 6, 7, 8, 10)])
    assert titles(dm.show_results(embeddings, queries=[0], top=2)) == ["query\nant", "1: miss\nbee", "2: hit\nant"]


def test_charts_show_counts_and_sizes(images):
    sampler = d.MultiScaleSampler(min_size=32, max_size=64, scale_batch=False)
    dm = d.ClassificationDataModule(images, batch_size=4, image_size=32, sampler=sampler, num_workers=0)
    assert [bar.get_height() for bar in dm.plot_classes().axes[0].patches[:8]] == [
        *kit.COUNTS["train"],
        *kit.COUNTS["val"],
    ]
    assert dm.plot_schedule(1).axes[0].lines[0].get_ydata().tolist() == [
        batch.inputs.shape[2] for batch in dm.train_dataloader()
    ]


def test_class_names_stay_text(tmp_path):
    kit.save(tmp_path / "<b>$\\nope$/1.jpg")
    kit.save(tmp_path / "plain/1.jpg")
    dm = d.ClassificationDataModule(tmp_path, batch_size=1, image_size=8, num_workers=0)
    assert "&lt;b&gt;" in dm._repr_html_() and dm.show_batch()._repr_png_() and dm.plot_classes()._repr_png_()
    assert repr(next(iter(dm.train_dataloader()))).startswith("Batch(inputs=float32[1, 3, 8, 8], targets=int64[1]")


def drawn_boxes(axes, at=0):
    return np.array([[*path.vertices[0], *path.vertices[2]] for path in axes.collections[at].get_paths()])


@pytest.fixture
def squares():
    """Two images of 96 x 64 pixels, with red, green and blue squares."""
    rows = ["file,x1,y1,x2,y2,label"]
    for name in "ab":
        pixels = np.zeros((64, 96, 3), np.uint8)
        for label, (x, y) in enumerate([(4, 8), (28, 40), (72, 16)]):
            pixels[y : y + 16, x : x + 16] = painted.PAINT[label]
            rows.append(f"{name}.png,{x},{y},{x + 16},{y + 16},{painted.NAMES[label]}")
        kit.save(f"{name}.png", pixels)
    Path("boxes.csv").write_text("\n".join(rows))
    return {"data": {"val": "boxes.csv"}, "classes": painted.NAMES, "num_workers": 0}


@pytest.mark.parametrize("style", ["torchvision", "detr", "plain"])
def test_boxes_are_drawn_on_their_objects(squares, style):
    axes = d.DetectionDataModule(**squares, style=style, image_size=(32, 48)).show_batch(limit=1).axes[0]
    assert [text.get_text() for text in axes.texts] == painted.NAMES and axes.get_title() == "3 objects"
    assert np.allclose(drawn_boxes(axes), [[2, 4, 10, 12], [14, 20, 22, 28], [36, 8, 44, 16]], atol=1e-4)
    assert axes.images[0].get_array()[24, 18].tolist() == [0, 255, 0]


@pytest.mark.parametrize("tiles", [None, d.Tiles((64, 48))])
def test_a_detectors_mistakes_are_drawn_where_they_are(squares, tiles):
    class Careless(painted.Detector):
        def found(self, planes):
            """It takes blue for green, and adds a guess that it has no faith in."""
            found = super().found(planes)
            boxes = torch.cat([found["boxes"], torch.tensor([[20.0, 0, 30, 5]])])
            labels = torch.tensor([*found["labels"].clamp(max=2), 1])
            return {"boxes": boxes, "labels": labels, "scores": torch.tensor([*found["scores"] * 0.9, 0.1])}

    dm = d.DetectionDataModule(**squares, tiles=tiles, image_size=None if tiles else (64, 96))
    figure = dm.show_mistakes(dm.predict(Careless()), limit=1)
    (axes,), left = figure.axes, 24 if tiles else 72
    assert axes.get_title() == "1 missed, 1 false\na.png" and "score of 0.90" in figure.texts[0].get_text()
    assert [text.get_text() for text in axes.texts] == ["blue", "green 0.90"]
    assert np.allclose(drawn_boxes(axes, 1), [[left, 16, left + 16, 32]] * 2) and len(drawn_boxes(axes)) == 2
    assert titles(dm.show_mistakes(dm.predict(painted.Detector()))) == []
