"""What each process of a distributed test runs: `ranks.py JOB MEDIA`. Each rank saves what it saw."""

import inspect
import os
import sys
import warnings

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from pytorch_lightning import seed_everything

import cases
import datamodules as d
import kit
from cases import Recorder, trainer
from datamodules.metrics import Accuracy, MeanIoU, Predictions, VideoAccuracy

RESUMED = "classification-multi_scale"


class Scorer(Recorder):
    """Scores fixed features, with a collective at every step."""

    def on_validation_start(self):
        dm = self.trainer.datamodule
        accuracy = VideoAccuracy() if isinstance(dm, d.VideoDataModule) else Accuracy()
        accuracy = MeanIoU(4) if isinstance(dm, d.SegmentationDataModule) else accuracy
        self.meters = [accuracy, Predictions(), *([dm.metric()] if isinstance(dm, d.RetrievalDataModule) else [])]
        self.meters = [] if isinstance(dm, d.ImageTextDataModule) else self.meters
        self.meters = [dm.metric()] if isinstance(dm, d.DetectionDataModule) else self.meters

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.log("rows", float(len(batch.valid)), on_step=True, sync_dist=True)
        inputs = batch.inputs[-1] if isinstance(batch.inputs, list) else batch.inputs
        for meter in self.meters:
            if isinstance(batch.targets, list):
                meter.update(list(map(roughly, batch.targets)), batch)
                continue
            pixels = isinstance(meter, MeanIoU)
            meter.update(inputs[:, :4].argmax(1) if pixels else inputs.flatten(1)[:, ::150][:, :4], batch)

    def on_validation_epoch_end(self):
        self.scores = [meter.compute() for meter in self.meters]
        if isinstance(dm := self.trainer.datamodule, d.ImageTextDataModule):
            self.scores = [*(embeddings := dm.embed_split(cases.Towers(), "val")), dm.score(*embeddings)]


def roughly(target):
    return target | {"boxes": target["boxes"].round(), "scores": target["area"].sin()}


class Shards(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ((kit.picture(number), number % 2) for number in range(self.count))


class Logger(Recorder):
    def validation_step(self, batch, index):
        self.log("index", batch.indices[batch.valid].double().mean(), sync_dist=True)  # NaN for padding alone
        self.log("rows", float(len(batch.indices)), sync_dist=True, reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.failures = sorted(os.path.basename(path) for path in self.trainer.datamodule.failures)


class Counter(Recorder):
    def training_step(self, batch, index):
        self.trained.append(len(batch))
        return self.weight.sum()


class Lister(Recorder):
    def training_step(self, batch, index):
        self.trained.append(batch.tolist())
        return self.weight.sum()


class Interrupted(Recorder):
    def predict_step(self, batch, batch_idx):
        self.evaluated += batch.indices[batch.valid].tolist()
        return batch.inputs.flatten(1)[:, :3]


def refuse_cpu_tensors():
    """As NCCL does, in the library's own collectives. DDP and Lightning have to go on using the group."""

    def refusing(collective):
        def call(*args, **kwargs):
            group = inspect.signature(collective).bind(*args, **kwargs).arguments.get("group")
            assert group is not None or not sys._getframe(1).f_globals["__name__"].startswith("datamodules")
            return collective(*args, **kwargs)

        return call

    torch.distributed.get_backend_config = lambda *_: "ipu:nccl"  # a device that no machine here has
    for name in ("all_gather", "all_gather_object", "all_reduce", "broadcast", "broadcast_object_list"):
        setattr(torch.distributed, name, refusing(getattr(torch.distributed, name)))


def refusal(action):
    try:
        action()
    except d.DataError as error:
        return str(error)


def predicted(devices):
    """Two steps, and then the rest."""
    dm = d.ClassificationDataModule({"val": "bad"}, batch_size=1, image_size=8, num_workers=0)
    for limit in (2, None):
        runner, model = trainer(devices=devices, limit_predict_batches=limit), Interrupted()
        table = dm.predict(model, runner, outputs="features", progress=f"progress{devices}")
    return table.to_arrow().to_pydict(), model.evaluated


def stand_ins(media, rank):
    results = {}
    for name, data, size in (
        ("uneven", f"{media}/images/val", 3),
        ("padded", f"{media}/images/val", 1),
        ("bad", "bad", 2),
    ):
        model, dm = Logger(), d.ClassificationDataModule({"val": data}, batch_size=size, image_size=8, num_workers=0)
        results[name] = trainer(devices=2).validate(model, dm, verbose=False)[0], model.failures
    dm = d.ClassificationDataModule(
        {"val": f"{media}/images/val"}, sampler=d.FullBatchSampler(), image_size=8, num_workers=0
    )
    results["whole_batches"] = trainer(devices=2).validate(Logger(), dm, verbose=False)[0]
    results["table"] = predicted(2)
    other = d.ClassificationDataModule({"val": "bad"}, exclude=["a/0.jpg", "a/7.jpg"], image_size=8, num_workers=0)
    results["other"] = len(kit.epoch(other.val_dataloader())), other.failures
    model = Counter()
    trainer(devices=2, max_epochs=2).fit(model, d.Loader(range(9), batch_size=4))
    results["short"] = model.trained
    seed_everything(3 + rank)
    alone, items = Recorder(), Lister()
    trainer(devices=2, max_epochs=2).fit(alone, cases.build(RESUMED, media).train_dataloader())
    trainer(devices=2, max_epochs=1).fit(items, d.Loader(range(12), batch_size=2, shuffle=True))
    results["loader_alone"], results["seeded_items"] = alone.trained, items.trained
    del os.environ["PL_GLOBAL_SEED"]
    dm = d.ClassificationDataModule(f"{media}/images", exclude=[f"train/ant/{rank}.jpg"], batch_size=4, num_workers=0)
    results["other_files"] = refusal(lambda: trainer(devices=2, max_steps=1).fit(Recorder(), dm))
    own = torch.utils.data.RandomSampler(range(10), generator=torch.Generator().manual_seed(rank))
    results["own_generator"] = next(iter(d.Loader(range(10), batch_size=5, sampler=own, seed=0))).tolist()
    results["unsharded"] = [batch.tolist() for batch in d.Loader(range(4), batch_size=2, shard=False)]
    for name, options in {
        "sampler": {"sampler": [3, 2, 1, 0], "batch_size": 2},
        "batch_sampler": {"batch_sampler": [[0], [1, 2], [3], [0]]},
        "distributed": {"sampler": torch.utils.data.DistributedSampler(range(4), shuffle=False), "batch_size": 2},
    }.items():
        results[name] = [batch.tolist() for batch in d.Loader(range(4), **options)]

    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    fabric.seed_everything(3 + rank)
    dm = cases.build(RESUMED, media)
    train, val = fabric.setup_dataloaders(dm.train_dataloader(), dm.val_dataloader())
    results["fabric"] = kit.epoch(train) + kit.epoch(train), kit.epoch(val)
    own = fabric.setup_dataloaders(d.Loader(range(4), sampler=[rank, rank + 2]), use_distributed_sampler=False)
    results["own_shard"] = [int(batch) for batch in own]

    strategy = ModelParallelStrategy(lambda model, mesh: model, data_parallel_size=1, tensor_parallel_size=2)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    loader = cases.build(RESUMED, media, num_workers=None, seed=3).train_dataloader()
    results["tensor_parallel"] = kit.epoch(loader), loader.num_workers
    return results


def one_node(media, devices):
    def make(**options):
        return trainer(devices=devices, **options)

    results, rank = {}, int(os.environ.get("RANK", 0))
    for case in cases.CASES:
        model = Scorer()
        make(max_epochs=1, num_sanity_val_steps=0).fit(model, cases.build(case, media))
        results[case] = model.trained, model.evaluated, model.scores

    seed_everything(3 + rank)  # rank 0's counts
    model = Recorder()
    make(max_epochs=2, callbacks=cases.SaveEverywhere(f"on{devices}")).fit(
        model, cases.build(RESUMED, media, num_workers=1)
    )
    results["whole"] = model.trained
    del os.environ["PL_GLOBAL_SEED"]
    if devices == 1:
        return results
    for name in ("on1/step-2", "on1/epoch-3", "on2/step-4"):
        model = Recorder()
        make(max_epochs=2).fit(model, cases.build(RESUMED, media), ckpt_path=f"{name}.ckpt")
        results[name] = model.trained

    for name, count, sharded in (("stream", 21, False), ("shards", (9, 17)[rank], True)):
        model, data = Recorder(), {"train": Shards(count), "val": Shards(count)}
        dm = d.ClassificationDataModule(data, batch_size=4, image_size=8, num_workers=0, sharded_stream=sharded)
        make(max_epochs=1, num_sanity_val_steps=0).fit(model, dm)
        results[name] = model.trained, model.evaluated
    results["loader"] = [batch.tolist() for batch in d.Loader(range(10), batch_size=2)]
    return results | stand_ins(media, rank)


def two_nodes(media):
    results = {}
    for case in ("classification-default", "classification-node_local", "video-default", "retrieval-default"):
        model = Scorer()
        trainer(max_epochs=2, devices=1, num_nodes=2, strategy="ddp").fit(model, cases.build(case, media))
        results[case] = model.trained, model.evaluated, model.scores
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job, media = sys.argv[1:]
    if job == "nodes":
        torch.distributed.new_group = None  # a back end that takes the tensors must need no second group
    else:
        refuse_cpu_tensors()
    torch.save(two_nodes(media) if job == "nodes" else one_node(media, 2), f"{job}{os.environ['RANK']}.pt")
