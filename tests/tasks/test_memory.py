"""What a checkpoint remembers, and serving from it."""

import dataclasses
import io
import pickle
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

import cases
import datamodules as d
import kit
from datamodules.samples import registry
from learners import Linear, trained

Images = d.ClassificationDataModule
ODD = {"mean": (0.3, 0.2, 0.1), "std": 0.5, "crop_pct": 0.7, "interpolation": "bilinear"}
SMALL = {"image_size": 16, "batch_size": 4, "num_workers": 0}


def flat(folder, into="new"):
    Path(into).mkdir()
    for at, path in enumerate(sorted(Path(folder).glob("*/*"))):
        shutil.copy(path, f"{into}/{at:02}{path.suffix}")
    return into


def load(kind=Images, **settings):
    return kind.load_from_checkpoint("model.ckpt", num_workers=0, **settings)


@pytest.mark.parametrize("weights_only", [False, True])
def test_new_files_get_the_classes_and_pixels_of_training(images, weights_only):
    network = timm.create_model(
        "resnet10t", pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3), "input_size": (3, 24, 20)}
    )
    dm = Images(images, augment=d.Augment(model=network), batch_size=4, num_workers=0, exclude=["train/ant/0.jpg"])
    trained(dm, weights_only=weights_only)
    new = load(data=flat(images / "val"))
    assert new.classes == kit.CLASSES and new.exclude is None
    assert torch.equal(kit.inputs(new.predict_dataloader()), kit.inputs(dm.val_dataloader()))
    for day in ("monday", "tuesday"):
        shutil.copytree(images / "val/cat", f"days/{day}")
    assert len(load(data="days").paths("predict")) == 6 and load(data="days", classes=None).num_classes == 2
    shutil.copytree(images / "val/cat", "cats/val/cat")
    assert {int(y) for _, labels in load(data="cats").val_dataloader() for y in labels} == {2}


def test_the_training_data_keeps_its_fold_and_position_wherever_it_is(images):
    rows = [(str(path.relative_to(images)), path.parent.name, path.stem) for path in sorted(images.glob("train/*/*"))]
    frame = pandas.DataFrame(rows, columns=["file", "kind", "patient"])
    settings = {"root": images, "columns": {"label": "kind"}, "folds": 3, "fold": 1, "group_by": "patient"}
    trained(dm := Images(frame, **settings | SMALL))
    assert b"0.jpg" not in Path("model.ckpt").read_bytes()
    frame.to_csv("moved.csv", index=False)
    for data in (frame, "moved.csv"):
        assert load(data=data).paths("val") == dm.paths("val")
    assert set(load(data=frame[3:], root=images).paths("val")) <= set(dm.paths("val"))
    other = load(data=frame[frame.patient < "2"].assign(file=lambda f: f.file.str.replace("train", "val")), root=images)
    assert other.folds is None and len(other.paths("train")) == 8
    with pytest.raises(d.SettingError, match="Give `data` to `load_from_checkpoint`"):
        load().paths("val")
    frame[["file", "patient"]].to_csv("test.csv", index=False)
    assert len(load(data="test.csv", root=images).paths("predict")) == 29
    assert load(data=frame, fold=2).paths("val") == Images(frame, **settings | {"fold": 2}).paths("val")
    assert load(data=frame, val_split=0.2, global_batch_size=6).folds is None

    class Save(cases.pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint("model.ckpt")

    cases.trainer(max_steps=2, limit_val_batches=0, callbacks=Save()).fit(Linear(), Images(images, **SMALL))
    assert kit.epoch(load().train_dataloader()) == kit.epoch(Images(images, **SMALL).train_dataloader())[2:]


def test_hparams_are_plain_current_and_without_credentials():
    @dataclasses.dataclass(kw_only=True, eq=False)
    class Own(Images):
        hub_token: str = ""

    dm = Own(
        {"train": "s3://me:hunter2@bucket/a", "val": ["https://example.org/1.jpg?token=hunter2"]},
        root={"train": Path("/a"), "val": "https://me:hunter2@example.org/"},
        hub_token="hunter2",
        storage_options={"client_kwargs": {"x": "hunter2"}},
        augment=d.Augment(hflip=np.float32(0.25)),
        sampler=d.MultiScaleSampler(d.RepeatedSampler(repeats=2)),
        transform={"test": np.negative},
    )
    dm.batch_size = 7
    torch.save(dict(dm.hparams), file := io.BytesIO())
    kept = dm.checkpoint_memory.without_credentials()
    assert b"hunter2" not in file.getvalue() and "hunter2" not in repr([kept.data, kept.root, kept.storage_options])
    hparams = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert hparams["data"] == {"train": "s3://bucket/a", "val": ["https://example.org/1.jpg"]}
    assert (dm.hparams.batch_size, hparams["augment"]["hflip"], hparams["transform"]) == (
        7,
        0.25,
        {"test": "<negative>"},
    )


def test_a_checkpoint_cannot_name_code(images):
    trained(Images(images, **SMALL))
    checkpoint = torch.load("model.ckpt", weights_only=True)
    memory = checkpoint["ClassificationDataModule"]["memory"]
    for kind in ("os.system", "Popen", "ClassificationDataModule"):
        memory["settings"]["augment"] = {"_kind": kind}
        torch.save(checkpoint, "model.ckpt")
        with pytest.raises(d.DataError, match="unknown kind"):
            load()
    memory["settings"] = {"data": "x", "cache_dir": "elsewhere", "storage_options": {"a": 1}}
    torch.save(checkpoint, "model.ckpt")
    assert (load().cache_dir, load().storage_options) == (None, None)
    memory["version"] = 3
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(d.DataError, match="Upgrade"):
        load()
    torch.save(checkpoint | {"code": shutil.copy}, "model.ckpt")
    with pytest.raises(d.DataError, match="could run code"):
        load()


def test_callables_are_asked_for(images):
    def resize(size):
        return transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor()])

    dm = Images(images, transform=resize(12), sampler=cases.RareFirst(), **SMALL)
    trained(dm)
    with pytest.raises(d.SettingError, match=r"transform=<Compose \w+>, but a checkpoint holds no code"):
        load()
    with pytest.warns(d.DataWarning, match="lacks sampler=<RareFirst>"):
        assert kit.epoch(load(transform=resize(12)).val_dataloader()) == kit.epoch(dm.val_dataloader())
    for other in (resize(13), None):
        with pytest.warns(d.DataWarning, match="transform was <Compose"):
            next(iter(load(transform=other, sampler=None).val_dataloader()))

    dm = Images(images, **SMALL)
    dm.add_transform(Image.Image.copy)
    dm.add_transform(print, splits="test")
    trained(dm)
    with pytest.raises(d.SettingError, match=r"steps <copy>.*`add_transform` again"):
        load().eval_transform()
    (again := load()).add_transform(Image.Image.copy)
    again.eval_transform()


@pytest.mark.parametrize("way", ["ckpt_path", "loaded", "fitted", "loader"])
def test_a_model_is_tested_with_its_preprocessing_unless_another_is_chosen(images, way):
    dm = Images(images, augment=d.Augment(**ODD), **SMALL)
    model = trained(dm, through=dm.train_dataloader() if way == "loader" else None)
    model = {"loaded": Linear.load_from_checkpoint("model.ckpt"), "fitted": model}.get(way, Linear())
    options = {"ckpt_path": "model.ckpt" if way in ("ckpt_path", "loader") else None, "verbose": False}

    def test(**settings):
        other = Images({"test": images / "val"}, **SMALL | settings)
        cases.trainer().test(model, other.test_dataloader() if way == "loader" else other, **options)
        return other

    test(augment=d.Augment(**ODD, hflip=0, auto_augment="rand-m9"), batch_size=3)
    for left_open in ({"image_size": None}, {"augment": d.Augment(std=0.5)}):
        assert torch.equal(kit.inputs(test(**left_open).test_dataloader()), kit.inputs(dm.val_dataloader()))
    with pytest.warns(d.DataWarning, match=r"image_size was \(16, 16\), and is \(20, 20\); augment.std was") as told:
        test(augment=d.Augment(**ODD | {"std": 1}), image_size=20)
    assert sum(each.category is d.DataWarning for each in told) == 1
    with pytest.warns(d.DataWarning, match="the classes were ant, bee, cat, dog, and are dog"):
        test(augment=d.Augment(**ODD), classes=kit.CLASSES[::-1])
    if way == "fitted":  # a checkpoint's weights take the place of the model's own
        trained(Images(images, **SMALL | {"image_size": 24}), "other.ckpt", weights_only=True)
        options["ckpt_path"] = "other.ckpt"
        test(image_size=24)
        options["ckpt_path"] = None
    if way in ("loaded", "fitted"):  # other weights are of unknown origin
        model.load_state_dict(Linear(seed=1).state_dict())
        test(image_size=20)


def test_one_datamodule_serves_each_model_in_turn_and_by_its_classes(images):
    shutil.copytree(images / "val", "some", ignore=shutil.ignore_patterns("ant", "cat"))
    dm = Images({"test": "some"}, num_workers=0)
    for settings in ({"augment": d.Augment(**ODD)}, {"image_size": 24}):
        trained(own := Images(images, **SMALL | settings))
        cases.trainer().test(Linear.load_from_checkpoint("model.ckpt"), dm, verbose=False)
        assert dm.classes == kit.CLASSES
        assert torch.equal(kit.inputs(dm.test_dataloader())[0], kit.inputs(own.val_dataloader())[3])
    trained(Images(images, transform=transforms.ToTensor(), **SMALL | {"batch_size": 1}))
    with pytest.raises(d.SettingError, match="Give `transform` again"):
        cases.trainer().test(Linear(), dm, ckpt_path="model.ckpt")


def test_a_models_hyperparameters_keep_no_signature_of_a_frame():
    frame = pandas.DataFrame({"url": ["https://example.org/1.jpg"], "label": ["a"]})
    assert Images(frame).checkpoint_memory.without_credentials().data is frame
    assert b"hush" not in pickle.dumps(
        Images(frame.assign(url=frame.url + "?Signature=hush")).checkpoint_memory.without_credentials()
    )


def test_checkpoints_from_before_and_classes_with_their_own_arguments_load(images):
    trained(Images(images, **SMALL))
    checkpoint = torch.load("model.ckpt", weights_only=True)
    del checkpoint["ClassificationDataModule"]["memory"], checkpoint["datamodule_hyper_parameters"]
    torch.save(checkpoint, "model.ckpt")
    new = flat(images / "val")
    assert load(data=new, image_size=16).classes == kit.CLASSES
    with pytest.warns(d.DataWarning, match="does not hold the settings"):
        load(data=new)
    with pytest.raises(d.DataError, match="beginning with `data`"):
        load()

    class Mine(Images):
        def __init__(self, side=8, batch_size=2, **rest):
            super().__init__(images, image_size=side, batch_size=batch_size, **rest)
            self.save_hyperparameters()

    dm, logger = Mine(12, 3, num_workers=0, storage_options={"key": "hunter2"}), cases.pl.loggers.CSVLogger("logs")
    (trainer := cases.trainer(max_steps=1, limit_val_batches=0, logger=logger)).fit(Linear(), dm)
    trainer.save_checkpoint("model.ckpt")
    logged = Path(logger.log_dir, "hparams.yaml").read_bytes()
    assert b"image_size: 12" in logged and b"hunter2" not in logged + Path("model.ckpt").read_bytes()
    assert kit.epoch(load(Mine).val_dataloader()) == kit.epoch(dm.val_dataloader())


def test_serving_takes_any_form_of_an_image_and_needs_no_data(images):
    shutil.copytree(images, "photos")
    trained(dm := Images("photos", augment=d.Augment(**ODD), **SMALL))
    expected, path = kit.inputs(dm.val_dataloader())[5], Path(shutil.copy(dm.paths("val")[5], "upload"))
    shutil.rmtree("photos")
    serve, picture = pickle.loads(pickle.dumps(load().eval_transform())), Image.open(path)
    forms = [path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), picture, np.array(picture)]
    with ThreadPoolExecutor(3) as threads:
        served = list(threads.map(serve, [*forms, transforms.functional.pil_to_tensor(picture)]))
    assert all(torch.equal(each, expected) for each in served) and serve.classes == kit.CLASSES
    reference = timm.data.create_transform(16, **ODD | {"std": (0.5,) * 3})(picture)
    assert (served[0] - reference).abs().max() < 2.1 / 255 / 0.5
    for wrong, message in [
        ("none.jpg", "Cannot read none.jpg"),
        (b"text", "Cannot read the given bytes"),
        (3, "Give a"),
    ]:
        with pytest.raises(d.DataModulesError, match=message):
            serve(wrong)

    class Files(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return serve(path)

    with warnings.catch_warnings(action="ignore"):
        loader = torch.utils.data.DataLoader(
            Files(), 2, sampler=range(4), num_workers=1, multiprocessing_context="fork"
        )
        assert all(torch.equal(row, expected) for batch in list(loader) for row in batch)


def test_a_registered_datasets_credentials_are_not_kept(images, monkeypatch):
    monkeypatch.setitem(registry.providers, "gated", lambda token, hubToken, year: images)
    dm = Images({"gated": {"token": "hush", "hubToken": "hush", "year": "2012"}}, **SMALL)
    trained(dm)
    shown = f"{dm!r} {dm.hparams} {dm.checkpoint_memory.without_credentials().data}"
    assert "hush" not in shown and "2012" in repr(dm) and b"hush" not in Path("model.ckpt").read_bytes()
    with pytest.raises(d.SettingError, match="Give `data`"):
        load().paths("val")


def test_a_subclass_gets_its_own_arguments_back(images):
    class Pets(Images):
        def __init__(self, folder, width=3):
            super().__init__(folder, **SMALL)
            self.width = width
            self.save_hyperparameters({"folder": str(folder), "width": width})

    class Forgetful(Images):
        def __init__(self, folder):
            super().__init__(folder, **SMALL)

    trained(Pets(images, 5))
    assert Pets.load_from_checkpoint("model.ckpt").width == 5
    trained(Forgetful(images))
    with pytest.raises(d.SettingError, match=r"'folder'.*save_hyperparameters"):
        Forgetful.load_from_checkpoint("model.ckpt")


def test_loose_files_beside_a_folder_are_predicted_without_a_warning(images):
    trained(Images(images, **SMALL))
    for name in ("new/0.jpg", "new/later/1.jpg"):
        kit.save(Path(name))
    assert len(load(data="new").paths("predict")) == 2
