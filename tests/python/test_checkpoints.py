"""Checkpoints and weights from Python."""

import json
import multiprocessing
import os
import signal
import zlib

import lockstep
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from support.fashion import FASHION
from support.forked import on_ranks
from support.networks import assert_same_weights, batch, mlp
from torch import nn
from torch.utils.data import TensorDataset

DATASET = TensorDataset(*batch(0, 26))


def run(folder, algorithm, stop=None, dropout=0.3, group=None, **options):
    """Three epochs of steps of 6 samples, from wherever the folder has got to."""
    model = nn.Sequential(nn.Dropout(dropout), *mlp())
    optimizer = algorithm(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=16)
    step = lockstep.TrainStep(model, optimizer, group=group, **options)
    loader = lockstep.Loader(DATASET, 6 // lockstep.init(group).size, seed=1, group=group)
    meter, values = lockstep.Meter(), {"count": 0, "sum": torch.zeros(2), "text": "", "odd": False, "x": 0.5}
    checkpoints = lockstep.Checkpointer(
        folder, model, optimizer, loader=loader, objects=scheduler, meters=meter, values=values, group=group
    )
    steps = checkpoints.resume()
    while loader.epoch < 3 and steps != stop:
        for inputs, targets in loader:
            meter.add(step(inputs, targets), step.outputs, targets)
            scheduler.step()
            steps += 1
            values.update(count=values["count"] + 1, sum=values["sum"] + 1, odd=not values["odd"])
            values.update(text=values["text"] + "é", x=values["x"] * 2)
            if steps == stop:
                checkpoints.save(steps)
                checkpoints.wait()
                break
    lockstep.save(model, f"{folder}/last.safetensors", group=group)
    text = values.pop("text")
    return load_file(f"{folder}/last.safetensors"), values, len(text), meter.total(group)._asdict()


@on_ranks(2)
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(rank, size):
    cases = [(lockstep.optim.AdamW, "optimizer"), (lockstep.optim.SGD, "full"), (torch.optim.AdamW, "none")]
    cases += [(torch.optim.SGD, "full"), (torch.optim.NAdam, "none")]
    for index, (algorithm, shard) in enumerate(cases):
        unbroken = run(f"unbroken{index}", algorithm, shard=shard)
        assert run(f"broken{index}", algorithm, stop=7, shard=shard)[2] == 7
        torch.testing.assert_close(run(f"broken{index}", algorithm, shard=shard), unbroken, rtol=0, atol=0)


@on_ranks(2)
def test_a_sharded_run_resumes_on_one_rank_with_pytorchs_optimizer(rank, size):
    alone = dist.new_group([0])
    run("run", lockstep.optim.AdamW, stop=7, dropout=0, shard="full")
    if rank == 0:
        resumed, unbroken = (
            run(folder, torch.optim.AdamW, dropout=0, group=alone) for folder in ("run", "new")
        )
        torch.testing.assert_close(resumed, unbroken, rtol=1e-4, atol=1e-5)


def test_a_checkpoint_of_the_command_resumes(jobs, tmp_path):
    flags = ["--data", FASHION, "--nproc=2", "--batch-size=3000", "--epochs=1", "--lr=0.25", "--out=run"]
    jobs.start(jobs.command, "train", "mnist-mlp", *flags).succeeds()
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer, loader = torch.optim.SGD(model.parameters()), lockstep.Loader(range(60_000))
    values = {"best_epoch": 0, "last_metrics": ""}
    folder = tmp_path / "run/checkpoints"
    assert lockstep.Checkpointer(folder, model, optimizer, loader=loader, values=values).resume() == 10
    torch.testing.assert_close(model.state_dict(), load_file(tmp_path / "run/model.safetensors"))
    assert (optimizer.param_groups[0]["lr"], loader.epoch, values["best_epoch"]) == (0.25, 1, 1)
    assert values["last_metrics"] == (tmp_path / "run/metrics.jsonl").read_text().strip()


def test_weights_are_those_of_the_state_dict_wrapped_or_not(tmp_path):
    def build(seed):
        model = nn.Sequential(*mlp(seed), nn.BatchNorm1d(3))
        model.register_buffer("table", torch.full((2,), seed), persistent=False)
        return model

    model, other = build(1), build(2)
    lockstep.save(lockstep.DistributedDataParallel(model), tmp_path / "ours.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "ours.safetensors"), model.state_dict())
    save_file(model.state_dict(), tmp_path / "theirs.safetensors")
    lockstep.load(other, tmp_path / "theirs.safetensors")
    assert_same_weights(other, model, 0)
    assert other.table.tolist() == [2, 2]
    with pytest.raises(lockstep.InputError, match="does not fit"):
        lockstep.load(mlp(), tmp_path / "ours.safetensors")
    lockstep.load(mlp(), tmp_path / "ours.safetensors", skip=lambda name: name.startswith("5."))


def test_what_could_not_be_restored_is_refused_when_it_is_saved(tmp_path):
    class WithExtra(nn.Module):
        def get_extra_state(self):
            return 1

    with pytest.raises(lockstep.InputError, match="extra state"):
        lockstep.save(WithExtra(), tmp_path / "model.safetensors")
    model, values = mlp(), {"best": 0}
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    checkpoints = lockstep.Checkpointer(tmp_path, model, objects=scheduler, values=values)
    values["best"] = 0.5
    with pytest.raises(lockstep.InputError, match=r"'best'.*another type"):
        checkpoints.save(1)
    scheduler.path = tmp_path
    with pytest.raises(lockstep.InputError, match="more than tensors and plain values"):
        checkpoints.save(1)


@on_ranks(2)
def test_a_signal_to_one_rank_stops_all(rank, size):
    with lockstep.StopSignal() as stop:
        assert stop.agreed() == 0
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        assert stop.agreed() == signal.SIGTERM


def test_a_forked_process_may_drop_a_checkpointer(tmp_path):
    checkpoints = [lockstep.Checkpointer(tmp_path, mlp())]
    checkpoints[0].save(1)
    worker = multiprocessing.get_context("fork").Process(target=checkpoints.clear, daemon=True)
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0
    assert checkpoints[0].resume() == 1


def test_a_forked_process_finishes_its_last_save_as_it_exits(tmp_path):
    kept = []

    def save_and_exit():
        torch.set_num_threads(1)
        kept.append(lockstep.Checkpointer(tmp_path, nn.Linear(3000, 3000), group=lockstep.Group.alone()))
        kept[0].save(7)

    rank = multiprocessing.get_context("fork").Process(target=save_and_exit)
    rank.start()
    rank.join(60)
    assert rank.exitcode == 0
    assert lockstep.Checkpointer(tmp_path, nn.Linear(3000, 3000)).resume() == 7


def test_a_large_files_checksum_is_zlibs(tmp_path):
    checkpoints = lockstep.Checkpointer(tmp_path, nn.Linear(1500, 1501))
    checkpoints.save(1)
    assert checkpoints.resume() == 1
    (folder,) = tmp_path.glob("step-*")
    listed = json.loads((folder / "manifest.json").read_text())["files"]["model.safetensors"]
    assert int(listed["crc32"], 16) == zlib.crc32((folder / "model.safetensors").read_bytes())
