"""The command's layouts, judged by a run in one process and by PyTorch."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

sys.path.append(str(Path(__file__).parents[2] / "bench" / "peers"))
from workloads import Gpt, resnet


@pytest.fixture
def lockstep(jobs):
    """Runs the command, and returns its lines of JSON."""

    def run(flags):
        output = jobs.start(jobs.command, *flags.split(), "--json").succeeds()
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    return run


@pytest.fixture
def photos(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (22, 28, 28, 3), np.uint8)
    for i, image in enumerate(pixels):
        folder = tmp_path / "photos" / ("train" if i < 18 else "val") / "ab"[i % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png")


def test_gpt_trains_resumes_and_scores_alike_in_any_layout(lockstep, tmp_path):
    (tmp_path / "text").write_text("Lockstep trains. " * 31)
    train = "train gpt --data text --resume --lr 1e-5"
    expected = lockstep(f"{train} --out one --epochs 2 --batch-size 2")
    found = lockstep(f"{train} --out many --epochs 1 --batch-size 1 --nproc 2 --shard full --recompute")
    found += lockstep(f"{train} --out many --epochs 2 --batch-size 1 --nproc 4 --stages 2 --shard full")
    for key in ("train_loss", "valid_loss", "valid_samples"):
        assert [epoch[key] for epoch in found] == pytest.approx([epoch[key] for epoch in expected], rel=1e-4)
    one, many = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "many"))
    Gpt(256).load_state_dict(many)
    assert all((one[name] - many[name]).abs().mean() < 3e-6 for name in one if "qkv.bias" not in name)
    [score] = lockstep("eval --weights many --data text --nproc 2 --stages 2")
    assert score["valid_loss"] == pytest.approx(found[1]["valid_loss"], rel=1e-5)


def test_a_resnet_is_fine_tuned_in_stages_and_scores_as_it_logged(lockstep, photos, tmp_path):
    before = resnet(18, classes=5).state_dict()
    save_file(before, tmp_path / "start.safetensors")
    flags = "--nproc 4 --stages 2 --shard full --micro-batches 2 --schedule gpipe --batch-size 5"
    [epoch] = lockstep(
        f"train resnet18 --data photos --pretrained start.safetensors --epochs 1 --out run {flags}"
    )
    after = load_file(tmp_path / "run/model.safetensors")
    resnet(18, classes=2).load_state_dict(after)
    for name in ("conv1.weight", "layer4.1.conv2.weight"):
        assert 0 < (after[name] - before[name]).abs().max() < 0.003  # two steps of AdamW
    assert after["layer3.0.bn1.num_batches_tracked"] == 4
    [score] = lockstep("eval --weights run --data photos")
    assert (score["valid_loss"], score["valid_samples"]) == pytest.approx((epoch["valid_loss"], 4), rel=1e-4)


def test_every_layout_of_an_mlp_gives_the_weights_of_one_process(lockstep, photos, tmp_path):
    results = []
    for flags in (
        "--batch-size 8",
        "--batch-size 4 --nproc 2 --shard none",
        "--batch-size 2 --nproc 4 --shard full --shards 2",
        "--batch-size 8 --micro-batches 3",
        "--batch-size 4 --nproc 4 --stages 2 --split 1,3",
    ):
        [epoch] = lockstep(f"train mnist-mlp --data photos --epochs 1 --lr 0.1 --out {len(results)} {flags}")
        weights = load_file(tmp_path / str(len(results)) / "model.safetensors")
        results.append((weights, {**epoch, "samples_per_second": 0}))
        torch.testing.assert_close(results[-1], results[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("model", ["mnist-cnn", "mnist-bn"])
def test_the_other_models_train_in_sharded_stages(lockstep, photos, model):
    flags = "--nproc 4 --stages 2 --shard full --batch-size 4 --precision bf16"
    [epoch] = lockstep(f"train {model} --data photos --epochs 1 {flags}")
    assert 0 < epoch["valid_loss"] < 2 and epoch["valid_samples"] == 4


def test_toy_is_timed_in_stages(lockstep):
    [result] = lockstep("bench train toy --nproc 2 --stages 2 --batch-size 4 --seconds 0.01")
    assert 0.9 < result["loss"] < 1.5 and result["samples_per_second"] == pytest.approx(
        4e3 / result["step_ms"], rel=0.05
    )


def test_a_dry_run_counts_the_state_and_trains_nothing(lockstep, jobs, tmp_path):
    size = 4 * sum(parameter.numel() for parameter in Gpt().parameters())
    ranks = lockstep("train gpt --dry-run --nproc 8 --shard full --shards 4 --batch-size 1")
    assert [rank["rank"] for rank in ranks] == list(range(8))
    assert [ranks[0][key] for key in ("weights", "gradients", "optimizer")] == [size / 4] * 3
    assert ranks[0]["traffic"] == 3 * size * 3 / 4 + size / 4
    output = jobs.start(
        jobs.command, *["train", "gpt", "--dry-run", "--nproc", "4", "--stages", "2", "--batch-size", "1"]
    ).succeeds()
    assert "ranks 4 = stages 2 x replicas 2 x shards 1" in output and "\n2-3     5-7 " in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nproc 8 --stages 3", "--stages 3 does not divide 8 ranks: use 1, 2, 4 or 8"),
        ("--nproc 4 --shard full --shards 3", "--shards 3 does not divide 4 ranks: use 1, 2 or 4"),
        ("--nproc 5 --stages 5", "--stages 5 does not fit a model of 4 parts"),
        ("--nproc 2 --stages 2 --split 2,3", "--split 2,3 does not fit"),
        ("--nproc 2 --shards 2", "--shards is for --shard full"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(jobs, photos, tmp_path, flags, message):
    assert message in jobs.start(jobs.command, "train", "mnist-mlp", "--data=photos", *flags.split()).fails(2)
    assert not (tmp_path / "runs").exists()
