"""`lockstep train --resume` under real signals, judged by an unbroken run and by Python's own readers."""

import gzip
import json
import os
import random
import re
import shutil
import signal
import struct
import subprocess
import time
import zlib
from contextlib import suppress

import psutil
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.fashion import FASHION
from support.jobs import PATIENCE, clean_environment, eventually

CNN = "mnist-cnn --epochs 3 --batch-size 1"  # on 2 ranks, 3 x 251 steps


def write_data(folder, samples):
    folder.mkdir()
    for split, count in (("train", samples), ("t10k", 101)):
        for kind, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
            header = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
            with gzip.open(FASHION / f"{split}-{kind}-ubyte.gz") as file:
                body = file.read(len(header) + torch.Size(shape).numel())[len(header) :]
            (folder / f"{split}-{kind}-ubyte").write_bytes(header + body)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("resume") / "mnist", 501)


def results(out):
    """All of a run's output but its speed."""
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    weights = {name: zlib.crc32((out / f"{name}.safetensors").read_bytes()) for name in ("model", "best")}
    return weights, [{**epoch, "samples_per_second": 0} for epoch in metrics]


@pytest.fixture(scope="module")
def unbroken(command, data):
    out = data.parent / "unbroken"
    flags = [*CNN.split(), "--nproc=2", "--data", data, "--out", out]
    subprocess.run([command, "train", *flags], check=True, env=clean_environment(), timeout=PATIENCE)
    return out


@pytest.fixture
def train(jobs, data):
    def start(flags, **options):
        flags = flags.split() + ([] if "--data" in flags else ["--data", data])
        return jobs.start(jobs.command, "train", *flags, **options)

    return start


def saved(out):
    return sorted((out / "checkpoints").glob("step-*[0-9]"))


def last_step(out):
    return max((int(path.name.split("-")[1]) for path in saved(out)), default=0)


def ranks_of(run):
    return [each for each in psutil.Process(run.process.pid).children(recursive=True) if not each.children()]


def heed_interrupts():
    """A shell makes its background jobs, as these tests may be, ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_killed_at_random_moments_and_during_saves_it_ends_as_an_unbroken_run(train, unbroken, tmp_path):
    out, chance = tmp_path / "runs/mnist-cnn-1", random.Random(1)
    partial, cut_saves, kills = out / "checkpoints/.partial", 0, 0
    while kills < 6 or cut_saves == 0:
        start = last_step(out)
        run = train(f"{CNN} --nproc 2 --checkpoint-every 5 --resume")
        eventually(lambda: last_step(out) > start or run.process.poll() is not None, "a save")  # noqa: B023
        processes = psutil.Process(run.process.pid).children(recursive=True)
        time.sleep(chance.uniform(0, 0.08))
        while kills % 2 and not partial.exists():
            assert run.process.poll() is None, run.output
        for each in processes[::-1] if kills % 2 else []:
            each.suspend()
        cut_saves += partial.exists() and kills % 2
        run.process.kill()
        for each in processes if kills % 2 else []:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        run.fails(-signal.SIGKILL)
        kills += 1
    assert "Resuming from step" in train(f"{CNN} --nproc 2 --checkpoint-every 25 --resume").succeeds()
    assert results(out) == results(unbroken)
    assert len(saved(out)) == 3 and not list(out.rglob("*.partial"))


def test_a_launcher_restarts_it_unattended(jobs, data, unbroken, tmp_path):
    flags = [*CNN.split(), "--data", data, "--out=out", "--checkpoint-every=25", "--resume"]
    run = jobs.run("--nproc-per-node 2 --max-restarts 2 --no-python", jobs.command, "train", *flags)
    for victim, step in enumerate((25, 75)):
        eventually(lambda: last_step(tmp_path / "out") >= step, "a save")  # noqa: B023
        ranks_of(run)[victim].kill()
        eventually(lambda: run.output.count("Resuming from step") > victim, "a restart")  # noqa: B023
    run.succeeds()
    assert results(tmp_path / "out") == results(unbroken)


def test_each_signal_saves_at_an_agreed_step(train, unbroken, tmp_path):
    out = tmp_path / "out"
    for number, to_one_rank, status in (
        (signal.SIGTERM, False, -signal.SIGTERM),
        (signal.SIGINT, False, -signal.SIGINT),
        (signal.SIGUSR1, False, 128 + signal.SIGUSR1),
        (signal.SIGTERM, True, 128 + signal.SIGTERM),
    ):
        resuming = out.exists()
        run = train(f"{CNN} --nproc 2 --out out --resume", preexec_fn=heed_interrupts)
        run.says("Resuming") if resuming else eventually((out / "checkpoints").exists, "its start")
        (ranks_of(run)[1] if to_one_rank else run.process).send_signal(number)
        assert int(re.search(r"Stopped at step (\d+)", run.fails(status))[1]) == last_step(out)
    assert "add --resume" in train(f"{CNN} --nproc 2 --out out").fails(2)
    train(f"{CNN} --nproc 2 --out out --resume").succeeds()
    assert results(out) == results(unbroken)


def test_a_signal_during_validation_keeps_the_epoch(train, tmp_path):
    data = write_data(tmp_path / "small", 8)
    for kind in ("images-idx3", "labels-idx1"):
        (data / f"t10k-{kind}-ubyte").unlink()
        (data / f"t10k-{kind}-ubyte.gz").symlink_to(FASHION / f"train-{kind}-ubyte.gz")
    flags, out = f"mnist-bn --data {data} --epochs 1 --nproc 2 --resume --out", tmp_path / "out"
    run, journal = train(f"{flags} out"), out / "journal.jsonl"
    eventually(lambda: journal.exists() and '"loss"' in journal.read_text(), "the epoch's only step")
    run.signal(signal.SIGTERM)
    assert "Stopped at step 1." in run.fails() and not (out / "metrics.jsonl").read_text()
    for folder in ("out", "unbroken"):
        train(f"{flags} {folder}").succeeds()
    assert results(out) == results(tmp_path / "unbroken")


def test_a_run_goes_on_from_before_a_damaged_checkpoint_and_refuses_another_run(train, unbroken, tmp_path):
    out, flags = tmp_path / "out", "--nproc 2 --out out --resume"
    train(f"mnist-cnn --epochs 2 --batch-size 1 {flags}").succeeds()
    before = results(out)
    other = write_data(tmp_path / "other", 501)
    (other / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 501) + bytes(501))
    for wrong, message in (
        ("mnist-mlp", "its model is 'mnist-cnn', but this run's is 'mnist-mlp'"),
        ("mnist-cnn --data other", "its data set is"),
        ("mnist-cnn --precision bf16", "its --precision is"),
    ):
        assert message in train(f"{wrong} {flags}").fails(2)
    assert results(out) == before

    os.truncate(saved(out)[-1] / "optimizer.safetensors", 1000)
    output = train(f"{CNN} {flags}").succeeds()
    assert "step-000000502 is damaged" in output and "Resuming from step 251" in output
    assert (out / "checkpoints/step-000000502.damaged/model.safetensors").exists()
    assert results(out) == results(unbroken)

    # As if it had been killed between its last checkpoint and its results.
    (out / "model.safetensors").unlink()
    os.truncate(out / "metrics.jsonl", (out / "metrics.jsonl").stat().st_size - 9)
    train(f"{CNN} {flags}").succeeds()
    assert results(out) == results(unbroken)


def test_a_resnet_on_streamed_and_augmented_photos_resumes_in_mid_epoch(train, tmp_path):
    chance = random.Random(2)
    for number in range(40):
        path = tmp_path / f"photos/{number % 2}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (50, 40), chance.randbytes(6000)).save(path)
    flags = (
        "resnet18 --data photos --image-size 32 --cache-mib 0 --nproc 2 --batch-size 2 --epochs 1 --resume"
    )
    train(f"{flags} --out out --checkpoint-every 5").succeeds()
    expected = results(tmp_path / "out")
    first, *later = saved(tmp_path / "out")
    for checkpoint in later:
        shutil.rmtree(checkpoint)
    assert first.name == "step-000000005"
    assert "Resuming from step 5" in train(f"{flags} --out out").succeeds()
    assert results(tmp_path / "out") == expected
    shutil.rmtree(tmp_path / "out")  # half a gigabyte


def test_an_elastic_job_that_loses_a_host_takes_each_sample_once(jobs, hosts, train, tmp_path):
    # With weights that barely move, the mean loss of an epoch is that of exactly its samples.
    data = write_data(tmp_path / "larger", 1201)
    flags = ["mnist-mlp", "--data", data, "--epochs=1", "--batch-size=2", "--lr=1e-30", "--resume"]
    job = "--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint node1 --rdzv-id job --no-python"
    job += " --rdzv-conf keep_alive_interval=1,keep_alive_max_attempt=3"
    nodes, out = hosts(3), tmp_path / "out"
    command = [jobs.command, "train", *flags, "--out=out", "--checkpoint-every=25"]
    launchers = [jobs.run(job, *command, host=node, env={"OMP_NUM_THREADS": 1}) for node in nodes]
    eventually(lambda: last_step(out) >= 25, "a save")
    nodes[1].kill()
    launchers[2].succeeds()
    assert "A step now has 4 samples, not 6" in launchers[0].succeeds()

    train(f"mnist-mlp --data {data} --epochs 1 --lr 1e-30 --out alone").succeeds()
    [elastic], [alone] = results(out)[1], results(tmp_path / "alone")[1]
    assert elastic["train_loss"] == pytest.approx(alone["train_loss"], rel=1e-7)
    assert elastic["train_accuracy"] == alone["train_accuracy"]


def test_python_reads_a_checkpoint_and_we_resume_from_the_files_it_writes(train, unbroken, tmp_path):
    out, flags = tmp_path / "out", "--nproc 2 --out out --resume"
    train(f"mnist-cnn --epochs 2 --batch-size 1 {flags}").succeeds()
    checkpoint = saved(out)[-1]
    text = (checkpoint / "manifest.json").read_text()
    manifest = json.loads(text)
    assert manifest.pop("crc32") == f"{zlib.crc32(text.partition(chr(10))[2].encode()):08x}"
    assert (manifest["version"], manifest["step"], manifest["loader"]["epoch"]) == (1, 502, 2)
    weights = load_file(out / "model.safetensors")
    torch.testing.assert_close(load_file(checkpoint / "model.safetensors"), weights, rtol=0, atol=0)
    moments = load_file(checkpoint / "optimizer.safetensors")
    assert all(moments[f"0.{name}.momentum_buffer"].shape == weights[name].shape for name in weights)
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata()["model"] == "mnist-cnn"

    for name, entry in manifest["files"].items():
        prefix = "module." if name == "model.safetensors" else ""
        tensors = {prefix + key: tensor.clone() for key, tensor in load_file(checkpoint / name).items()}
        save_file(tensors, checkpoint / name, {"writer": "Python"})
        content = (checkpoint / name).read_bytes()
        entry.update(bytes=len(content), crc32=f"{zlib.crc32(content):08x}")
    rest = json.dumps(manifest)[1:]
    (checkpoint / "manifest.json").write_text(f'{{"crc32": "{zlib.crc32(rest.encode()):08x}",\n{rest}')
    assert "Resuming from step 502" in train(f"{CNN} {flags}").succeeds()
    assert results(out) == results(unbroken)


def test_bf16_learns_with_other_rounding_and_float32_weights(train, tmp_path):
    for precision in ("fp32", "bf16"):
        train(f"mnist-mlp --nproc 2 --epochs 2 --lr 0.1 --precision {precision} --out {precision}").succeeds()
    full, half = (load_file(tmp_path / out / "model.safetensors") for out in ("fp32", "bf16"))
    torch.testing.assert_close(half, full, rtol=0, atol=2e-3)
    assert not torch.allclose(half["3.weight"], full["3.weight"], rtol=0, atol=1e-6)
