"""Fabric, and the strategies that look into a loader or wrap it. `test_distributed.py` runs Fabric on two ranks."""

import queue
import threading
import types

import lightning
import lightning_fabric
import pytest
import torch
from pytorch_lightning.strategies import DeepSpeedStrategy, SingleDeviceStrategy

import cases
import datamodules as d
import kit
from datamodules import world

CASE = "classification-default"


@pytest.mark.parametrize("package", [lightning_fabric, lightning.fabric])
def test_fabric_sets_up_our_loaders_beside_others_and_they_resume(media, package):
    whole = cases.build(CASE, media).train_dataloader()
    expected = [kit.epoch(whole) for _ in range(3)]
    stopped = cases.build(CASE, media).train_dataloader()
    stopped.set_epoch(1)
    next(iter(stopped))

    fabric, dm = package.Fabric(accelerator="cpu"), cases.build(CASE, media)
    train, other = fabric.setup_dataloaders(dm.train_dataloader(), torch.utils.data.DataLoader(range(2)))
    train.load_state_dict(stopped.state_dict())
    assert [kit.epoch(train), kit.epoch(train)] == [expected[1][1:], expected[2]]
    assert type(other).__name__ == "_FabricDataLoader"


@pytest.mark.parametrize("moves", [True, False])
def test_fabric_chooses_the_device(media, moves):
    fabric = lightning_fabric.Fabric(accelerator="cpu")
    fabric.strategy._root_device = torch.device("meta")
    loaders = cases.build(CASE, media).val_dataloader(), d.Loader([(1, 2)])
    for loader in fabric.setup_dataloaders(*loaders, move_to_device=moves):
        assert next(iter(loader))[0].device.type == ("meta" if moves else "cpu")


def test_deepspeed_finds_the_batch_size(media):
    trainer, model = cases.trainer(), cases.Recorder()
    trainer._data_connector.attach_data(model, datamodule=cases.build(CASE, media))
    model.trainer = trainer
    assert DeepSpeedStrategy._auto_select_batch_size(types.SimpleNamespace(lightning_module=model)) == 8


def test_tensor_parallel_ranks_share_their_batches_but_not_their_cores(monkeypatch):
    monkeypatch.setattr(world.loky, "cpu_count", lambda: 64)
    monkeypatch.setattr(world.os, "cpu_count", lambda: 64)
    shares = {"rank": 1, "num_replicas": 2}
    strategy = types.SimpleNamespace(distributed_sampler_kwargs=shares, world_size=32, num_nodes=4, local_rank=5)
    found = world.strategy_world(strategy)
    assert (found.rank, found.devices, found.nodes, world.usable_cores(found)) == (1, 2, 2, 8)


class Ahead:
    """As XLA's wrapper, it fetches in a thread. This one starts to while a hook of the model is running."""

    def __init__(self, loader, model):
        self.loader, self.model = loader, model
        self.dataset, self.batch_sampler = loader.dataset, loader.batch_sampler

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        fetched, hook = queue.Queue(), self.model._current_fx_name
        self.model._current_fx_name = "on_train_epoch_start"
        thread = threading.Thread(target=lambda: [fetched.put(batch) for batch in self.loader])
        thread.start()
        thread.join()
        self.model._current_fx_name = hook
        return iter(fetched.queue)


class Threaded(SingleDeviceStrategy):
    def process_dataloader(self, loader):
        return Ahead(loader, self.lightning_module)


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("saved", ["step-2", "epoch-3"])
def test_a_strategy_that_fetches_in_a_thread_resumes_exactly(media, saved, estimate):
    whole, resumed = cases.Recorder(), cases.Recorder(estimate=estimate)
    cases.trainer(max_epochs=2, callbacks=cases.SaveEverywhere()).fit(whole, cases.build(CASE, media))
    cases.trainer(max_epochs=2, strategy=Threaded()).fit(resumed, cases.build(CASE, media), ckpt_path=f"{saved}.ckpt")
    assert resumed.trained == whole.trained[int(saved[-1]) :] and resumed.evaluated[-4:] == whole.evaluated[-4:]


@pytest.mark.parametrize("careful", [False, True])
def test_a_logged_mean_that_counts_padding_is_refused(media, careful):
    class Model(cases.Recorder):
        def validation_step(self, batch, index):
            indices = batch.indices[batch.valid] if careful else batch.indices
            self.log("index", indices.float().mean(), batch_size=len(indices) if careful else None)

    def validate():
        return cases.trainer().validate(Model(), cases.build(CASE, media, pad_label=-100), verbose=False)[0]["index"]

    if careful:
        assert validate() == 5
    else:
        with pytest.raises(d.SettingError, match=r"self.log\('index'.*batch.valid"):
            validate()
