"""Runs under a release, beside that release's own tests. `jobs.pt` says what to train."""
# ruff: noqa: E402

import contextlib
import importlib.metadata
import warnings

# Lightning would look for today's callback in that release.
entry_points = importlib.metadata.entry_points
importlib.metadata.entry_points = lambda **how: [] if "callbacks" in how.get("group", "") else entry_points(**how)

import torch

import cases
import kit

warnings.simplefilter("ignore")
media, chosen, divisions = torch.load("jobs.pt")
results, splits = {}, []
for case in chosen:
    dm, model, saver = cases.build(case, media), cases.Recorder(), cases.SaveEverywhere(case)
    cases.trainer(max_epochs=2, callbacks=saver if case.endswith("default") else None).fit(model, dm)
    loader = cases.build(case, media).train_dataloader()
    next(iter(loader))
    saved = {str(path): done for path, done in saver.saved.items()}
    results[case] = model.trained, kit.epoch(dm.val_dataloader()), saved, loader.state_dict()
for at, (task, settings) in enumerate(divisions):
    dm, model = cases.TASKS[task](**settings), cases.Recorder()
    cases.trainer(max_epochs=1, limit_val_batches=0, callbacks=cases.SaveEverywhere(str(at))).fit(model, dm)
    next(iter(loader := cases.TASKS[task](**settings).train_dataloader()))
    splits.append((list(dm.paths("val")), model.trained, loader.state_dict(), kit.epoch(dm.val_dataloader())))
torch.save((results, splits), "results.pt")


def stop(module, inputs):
    module.calls = getattr(module, "calls", 0) + 1
    if module.calls > 3:
        raise InterruptedError


if "segmentation" in cases.TASKS:  # the second release
    import datamodules as d

    settings = {"image_size": 16, "batch_size": 4, "num_workers": 0}
    dm = d.VideoDataModule("clips", windows=d.Windows(seconds=0.2), augment=d.Augment(hflip=0.2), **settings)
    dm.add_transform(torch.clone)
    torch.save(dm.without_credentials(), "datamodule.pt")  # as among a model's hyperparameters
    torch.save(model := torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 4)), "model.pt")
    model.register_forward_pre_hook(stop)
    with contextlib.suppress(InterruptedError):
        d.ClassificationDataModule("more", **settings | {"batch_size": 2}).predict(
            model, cases.trainer(), progress="kept"
        )
