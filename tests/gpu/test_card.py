"""What only a GPU can show. `make test-gpu` runs these, and DATAMODULES_TEST_DEVICE=cpu rehearses them without one."""

import os

import numpy as np
import pytest
import torch

import cases
import datamodules as d
import kit

DEVICE = os.environ.get("DATAMODULES_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")


def test_ranks_over_nccl_agree_with_one_process_and_resume_under_fsdp(media):
    """On two cards if there are. One card still has NCCL and FSDP, but no other rank."""
    count = min(torch.cuda.device_count(), 2) if DEVICE == "cuda" else 2
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"
    kit.python(*launch, kit.REPOSITORY / "tests/gpu/job.py", DEVICE, media)
    loader = cases.build("classification-multi_scale", media, seed=3).train_dataloader()
    expected = [batch.indices.tolist() for _ in range(2) for batch in loader]
    ranks = [torch.load(f"rank{rank}.pt") for rank in range(count)]
    for name, done in (("ddp", 0), ("ddp resumed", 4), ("fsdp", 0), ("fsdp resumed", 4)):
        steps = zip(*(rank[name] for rank in ranks), strict=True)
        assert [[index for part in step for index in part] for step in steps] == expected[done:], name
    embeddings = cases.build("retrieval-default", media).embed_split(torch.nn.Flatten(), "query")
    for rank in ranks:
        torch.testing.assert_close([rank["embedded"], rank["predicted"]], [embeddings] * 2, atol=1e-4, rtol=0)


def test_search_is_exact_under_tf32(images):
    rows = (torch.randn(10_500, 512, generator=torch.Generator().manual_seed(0)) + 1).relu().to(DEVICE)
    dm, query, gallery = d.RetrievalDataModule(images), rows[:500], rows[500:]
    exact = dm.search(query, gallery)
    torch.set_float32_matmul_precision("high")
    try:
        torch.testing.assert_close(dm.search(query, gallery), exact, atol=0, rtol=0)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_values_stay_exact_under_bf16_true():
    class Model(cases.Recorder):
        def validation_step(self, batch, index):
            self.evaluated.append((batch.inputs.dtype, batch.targets.device.type, batch.targets.tolist()))

    model, values = Model(), [1987.5, 2001.25]
    data = {"val": (np.zeros((2, 8, 8, 3), np.uint8), np.float32(values))}
    dm = d.ClassificationDataModule(data, target="value", image_size=8, num_workers=0)
    cases.trainer(accelerator=DEVICE, devices=1, precision="bf16-true").validate(model, dm, verbose=False)
    assert model.evaluated == [(torch.bfloat16, DEVICE, values)]


@pytest.mark.parametrize("size", [32, 224])
def test_device_decoding_reduces_large_photos(size):
    for number in range(2):
        kit.save(f"photos/{number}/a.jpg", kit.picture(number, 3000, 4000))
    options = {"image_size": size, "num_workers": 0, "normalize": False}
    usual, moved = (
        kit.inputs(d.ClassificationDataModule({"val": "photos"}, **options, **more).val_dataloader())
        for more in ({}, {"decode": "device", "device": DEVICE})
    )
    assert moved.device.type == DEVICE and (moved.cpu().float() - usual).abs().mean() < 3


def test_pinned_workers_on_their_numa_node_give_the_same_batches(media):
    usual = kit.epoch(cases.build("classification-default", media).train_dataloader())
    dm = cases.build("classification-default", media, num_workers=2, pin_memory=True, numa=True)
    assert kit.epoch(dm.train_dataloader()) == usual
    dm.device = DEVICE
    assert [batch.indices.tolist() for batch in dm.val_dataloader()] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10]]
    batches = list(d.Loader(range(4), num_workers=2, pin_memory=True))
    assert [batch.is_pinned() for batch in batches] == [torch.cuda.is_available()] * 4
