import pytest

import datamodules as d
import kit


def make(data, **options):
    return d.ClassificationDataModule(data, **{"batch_size": 100, "image_size": 8, "num_workers": 0} | options)


def folder(root, split, count, bad):
    good = kit.save("good.jpg", kit.picture(0, 8, 8)).read_bytes()
    (root / split / "a").mkdir(parents=True)
    for number in range(count):
        (root / split / f"a/{number:04}.jpg").write_bytes(b"" if number < bad else good)
    return root


@pytest.mark.parametrize(
    ("count", "bad", "stops"), [(40, 20, False), (40, 21, True), (600, 30, False), (600, 31, True)]
)
def test_the_limit_is_20_files_or_5_percent_of_the_split_wherever_they_lie(tmp_path, count, bad, stops):
    dm = make(folder(tmp_path, "val", count, bad))
    with pytest.warns(d.DataWarning):
        if stops:
            with pytest.raises(d.MediaError, match=rf"{bad} files have failed.*5% of the {count} .*datamodules check"):
                list(dm.val_dataloader())
        else:
            assert sum(int(batch.valid.sum()) for batch in dm.val_dataloader()) == count - bad
    assert len(dm.failures) == bad


class Files:
    def __init__(self, good, bad):
        self.files = [b"no"] * bad + [kit.save("good.jpg", kit.picture(0, 8, 8)).read_bytes()] * good

    def __iter__(self):
        return ((file, 0) for file in self.files)


@pytest.mark.parametrize(("good", "bad", "limit"), [(600, 25, None), (100, 25, "5%"), (10**5, 1200, "half")])
def test_a_stream_is_judged_at_its_end_unless_it_is_hopeless(good, bad, limit):
    loader = make({"val": Files(good, bad)}).val_dataloader()
    with pytest.warns(d.DataWarning):
        if limit:
            with pytest.raises(d.MediaError, match=limit):
                list(iter(loader))
        else:
            assert sum(len(batch.labels) for batch in loader) == good


def test_another_class_stands_in_for_a_class_of_one_bad_file(tmp_path):
    kit.touch(folder(tmp_path, "train", 7, 0), ["train/b/only.jpg"])
    dm = make(tmp_path, batch_size=4)
    with pytest.warns(d.DataWarning, match="only.jpg"):
        labels = [label for batch in dm.train_dataloader() for label in batch.labels.tolist()]
    assert labels == [0] * 8


def test_training_stops_at_a_class_without_a_readable_file(tmp_path):
    kit.touch(folder(tmp_path, "train", 30, 0), [f"train/owl/{at}.jpg" for at in range(2)])
    with pytest.raises(d.MediaError, match="no readable file of the class 'owl'"):
        list(make(tmp_path, batch_size=4).train_dataloader())


@pytest.mark.filterwarnings("ignore::datamodules.DataWarning")
@pytest.mark.parametrize(
    ("split", "count", "bad", "stops"),
    [("val", 8, 6, True), ("val", 600, 560, True), ("train", 600, 560, True), ("val", 600, 25, False)],
)
def test_a_split_that_is_mostly_bad_stops_even_a_pass_of_one_step(tmp_path, split, count, bad, stops):
    loader = getattr(make(folder(tmp_path, split, count, bad), batch_size=2), f"{split}_dataloader")()
    if stops:
        with pytest.raises(d.MediaError, match="half of the"):
            next(iter(loader))
    else:
        assert next(iter(loader)).unread.indices.tolist() == [0, 1]
