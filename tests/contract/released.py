"""Runs under a release, beside that release's own tests. `jobs.pt` says what to train."""

import warnings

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
