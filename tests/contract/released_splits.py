"""Runs under a release: trains for a step on each division in `divisions.pt`, and notes what was held out."""

import warnings

import torch

import cases
import kit

warnings.simplefilter("ignore")
results = []
for at, (task, settings) in enumerate(torch.load("divisions.pt")):
    dm, model, saver = cases.TASKS[task](**settings), cases.Recorder(), cases.SaveEverywhere(str(at))
    cases.trainer(max_epochs=1, limit_val_batches=0, callbacks=saver).fit(model, dm)
    next(iter(loader := cases.TASKS[task](**settings).train_dataloader()))
    results.append((list(dm.paths("val")), model.trained, loader.state_dict(), kit.epoch(dm.val_dataloader())))
torch.save(results, "splits.pt")
