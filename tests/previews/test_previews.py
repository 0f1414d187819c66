import numpy as np
import pytest
import torch

import datamodules as d
import kit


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
