import dataclasses
import sys

import hydra
import pytest
from omegaconf import OmegaConf

import datamodules as d
import kit
from datamodules.cli.config import build_datamodule, compose_config
from datamodules.cli.models import build_model

CONF = kit.REPOSITORY / "conf"
CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml"))]
REQUIRED = {"sampler=epoch": ["sampler.steps=2"], "sampler=subset": ["sampler.share=0.5"]}


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_composes_and_instantiates(choice, media):
    choice = f"+{choice}" if choice.startswith(("callbacks", "logger")) else choice
    config = compose_config([choice, "model.pretrained=false", *REQUIRED.get(choice, [])])
    config.datamodule.data = str(media / ("videos" if "Video" in config.datamodule._target_ else "images"))
    if "masks" in config.datamodule:
        config.datamodule.masks = str(media / "masks")
    if "tokenizer" in config.datamodule:
        config.datamodule.data = str(media / "captioned")
    if "style" in config.datamodule:
        config.datamodule.data = str(media / "objects")
    dm = build_datamodule(config)
    assert dm.num_classes == (0 if "tokenizer" in config.datamodule else 4 + len(dm.reserved_classes))
    if choice.startswith(("model", "experiment")):
        assert build_model(config, dm, 4).training
    if choice.startswith("trainer"):
        assert hydra.utils.instantiate(config.trainer, accelerator="cpu").max_epochs == 10


@pytest.mark.parametrize(
    "choice",
    [c for c in CHOICES if c.startswith(("datamodule", "sampler")) and "default" not in c]
    + ["augment=default", "mixup=mixup"],
)
def test_configs_mirror_the_constructors(choice):
    values = OmegaConf.to_container(compose_config([choice, "datamodule.data=x"])[choice.partition("=")[0]])
    fields = {f.name: f.default for f in dataclasses.fields(hydra.utils.get_class(values.pop("_target_"))) if f.init}
    assert values.keys() == fields.keys()
    for name in [name for name in values if name != "data" and "${" not in str(values[name])]:
        assert values[name] == (list(fields[name]) if isinstance(fields[name], tuple) else fields[name]), name


def test_from_config_nests_samplers_and_equals_python(images):
    overrides = [
        f"datamodule.data={images}",
        "datamodule.batch_size=8",
        "datamodule.num_workers=0",
        "mixup=cutmix",
        "seed=3",
    ]
    overrides += ["sampler=epoch", "sampler.steps=2", "+sampler@sampler.sampler=balanced", "datamodule.image_size=16"]
    sampler, mixup = d.EpochSampler(d.BalancedSampler(), steps=2), d.Mixup(mixup_alpha=0, cutmix_alpha=1)
    dm = d.ClassificationDataModule(
        images, batch_size=8, num_workers=0, image_size=16, sampler=sampler, mixup=mixup, seed=3
    )
    expected = kit.epoch(dm.train_dataloader())
    assert [kit.epoch(d.from_config(overrides).train_dataloader()) for _ in range(2)] == [expected] * 2


def test_inside_the_users_own_hydra_project(images, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [{datamodule: classification}, {augment: default}, {mixup: mixup}, {sampler: repeated}, _self_]\n"
        "hydra: {searchpath: [pkg://datamodules.conf]}\n"
        f"datamodule: {{data: {images}, batch_size: 4, image_size: [16, 24], num_workers: 0}}\n"
    )
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        dm = hydra.utils.instantiate(hydra.compose("mine").datamodule)
        assert d.from_config(["datamodule.data=x"]).data == "x" and hydra.compose("mine").datamodule.batch_size == 4
    assert next(iter(dm.train_dataloader())).inputs.shape == (4, 3, 16, 24)


@pytest.mark.parametrize(
    ("module", "settings", "command"),
    [
        ("torchcodec.decoders", {"decode": "device"}, "pip install 'torchcodec"),
        ("s3fs", {"data": "s3://bucket/a"}, "pip install s3fs"),
    ],
)
def test_a_missing_extra_names_its_install_command(images, monkeypatch, module, settings, command):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(d.DataModulesError, match=command):
        next(iter(d.ClassificationDataModule(**{"data": images} | settings).val_dataloader()))
