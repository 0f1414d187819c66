"""Real processes under torchrun, compared with one."""

import contextlib
import json
from pathlib import Path

import loky
import pytest
import torch

import cases
import kit
import ranks

TORCHRUN = ("-m", "torch.distributed.run", "--master-addr=127.0.0.1")


def joined(parts):
    return [[row for part in step for row in part] for step in zip(*parts, strict=True)]


def flat(steps):
    return sorted(row for step in steps for row in step)


def test_two_processes_agree_with_one(media):
    alone = ranks.one_node(media, 1)
    for number in range(8):
        kit.save(f"bad/a/{number}.jpg")
    for number in (0, 7):  # one for each rank
        Path(f"bad/a/{number}.jpg").write_text("no")
    kit.python(*TORCHRUN, f"--master-port={kit.free_port()}", "--nproc-per-node=2", ranks.__file__, "devices", media)
    first, second = (torch.load(f"devices{rank}.pt") for rank in range(2))

    for case in cases.CASES:
        trained, evaluated, scores = zip(first[case], second[case])
        assert (trained[1] if "full_batch" in case else joined(trained)) == alone[case][0], case
        if "full_batch" in case:
            assert evaluated[0] == evaluated[1]
        assert flat(evaluated[1] if "full_batch" in case else joined(evaluated)) == flat(alone[case][1]), case
        torch.testing.assert_close(scores, (alone[case][2],) * 2, rtol=0, atol=0, equal_nan="detection" in case)

    with pytest.warns(match="Cannot read|no sample"):
        table, _ = ranks.predicted(1)
    assert (first["table"], second["table"]) == ((table, [2, 4, 6]), (table, [3, 1, 5]))

    whole = alone["whole"]
    for name, done in (("whole", 0), ("on1/step-2", 2), ("on1/epoch-3", 3), ("on2/step-4", 4)):
        assert joined([first[name], second[name]]) == whole[done:], name
    back = cases.Recorder()
    cases.trainer(max_epochs=2).fit(back, cases.build(ranks.RESUMED, media), ckpt_path="on2/step-1.ckpt")
    assert back.trained == whole[1:]

    trained, evaluated = (
        [index for index, _ in flat(joined(parts))] for parts in zip(first["stream"], second["stream"])
    )
    assert (trained, evaluated) == (list(range(16)), list(range(21)))
    (trained0, evaluated0), (trained1, evaluated1) = first["shards"], second["shards"]
    assert len(trained0) == len(trained1) == 2 and len(evaluated0) == len(evaluated1) == 5
    assert (len(flat(evaluated0)), len(flat(evaluated1))) == (9, 17)
    assert joined([first["loader"], second["loader"]]) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]

    for seen in (first, second):
        assert seen["uneven"] == seen["padded"] == ({"index": pytest.approx(5), "rows": 11}, [])
        assert seen["bad"] == ({"index": pytest.approx(3.5), "rows": 6}, ["0.jpg", "7.jpg"])
        assert seen["unsharded"] == [[0, 1], [2, 3]]
        assert seen["tensor_parallel"] == (whole[: len(whole) // 2], min(max(loky.cpu_count() // 2, 1), 32))
        assert seen["other"] == (1, {})
        assert seen["whole_batches"] == {"index": pytest.approx(5), "rows": 11}
        assert "digest of their names and labels: rank" in seen["other_files"]
    assert joined([first["loader_alone"], second["loader_alone"]]) == whole
    assert flat(first["seeded_items"] + second["seeded_items"]) == list(range(12))
    assert first["short"] == second["short"] == [4, 1, 4, 1]
    assert sorted(first["own_generator"] + second["own_generator"]) == list(range(10))
    assert (first["own_shard"], second["own_shard"]) == ([0, 2], [1, 3])
    assert (first["sampler"], second["sampler"]) == ([[3, 2]], [[1, 0]])
    assert (first["batch_sampler"], second["batch_sampler"]) == ([[0], [3]], [[1, 2], [0]])
    assert (first["distributed"], second["distributed"]) == ([[0, 2]], [[1, 3]])
    trained, evaluated = map(joined, zip(first["fabric"], second["fabric"]))
    assert trained == whole and flat(evaluated) == flat(alone[ranks.RESUMED][1])


def test_a_rank_with_too_many_bad_files_stops_the_job():
    for number in range(60):  # only the second rank gets bad ones
        path = kit.save(f"broken/a/{number:02}.jpg")
        if number % 4 >= 2:
            path.write_text("no")
    Path("script.py").write_text(
        "import cases, datamodules as d\n"
        "dm = d.ClassificationDataModule({'val': 'broken'}, batch_size=2, num_workers=0)\n"
        "cases.trainer(devices=2).validate(cases.Recorder(), dm)\n"
    )
    output = kit.python(*TORCHRUN, f"--master-port={kit.free_port()}", "--nproc-per-node=2", "script.py", code=1)
    assert "past the limit of 20" in output


@pytest.mark.long
def test_two_nodes_agree_with_one_process(media):
    launch = *TORCHRUN, f"--master-port={kit.free_port()}", "--nnodes=2", "--nproc-per-node=1"
    with contextlib.ExitStack() as stack:
        nodes = [kit.start(*launch, f"--node-rank={node}", ranks.__file__, "nodes", media) for node in range(2)]
        for node in nodes:
            stack.callback(node.kill)
        for node in nodes:
            kit.finish(node)
    first, second = (torch.load(f"nodes{rank}.pt") for rank in range(2))
    for case in first:
        model = ranks.Scorer()
        cases.trainer(max_epochs=2).fit(model, cases.build(case, media))
        trained, evaluated, scores = zip(first[case], second[case])
        assert flat(joined(evaluated)) == flat(model.evaluated)
        torch.testing.assert_close(scores, (model.scores,) * 2, rtol=0, atol=0)
        if "node_local" in case:
            assert len(flat(joined(trained))) == len(flat(model.trained))
            assert [{index % 2 for index, _ in flat(steps)} for steps in trained] == [{0}, {1}]
        else:
            assert joined(trained) == model.trained


@pytest.mark.parametrize("strategy", ["ddp_notebook", "ddp_spawn"])
@pytest.mark.long
def test_launchers_that_copy_the_datamodule(media, strategy):
    script = Path("script.py")
    script.write_text(
        "import cases, sys\n"
        "if __name__ == '__main__':\n"
        "    dm = cases.build('classification-default', sys.argv[1], num_workers=1)\n"
        "    next(iter(dm.train_dataloader()))\n"
        "    trainer = cases.trainer(max_epochs=1, devices=2, strategy=sys.argv[2], limit_val_batches=0)\n"
        "    dm.start_method = 'fork'\n"
        "    trainer.fit(cases.Recorder(journal='rank'), dm)\n"
    )
    kit.python(script, media, strategy)
    parts = [map(json.loads, Path(f"rank{rank}").read_text().splitlines()) for rank in range(2)]
    expected = kit.epoch(cases.build("classification-default", media).train_dataloader())
    assert joined(parts) == json.loads(json.dumps(expected))
