"""`lockstep train` and `lockstep bench train` as users run them, with PyTorch as the judge."""

import fcntl
import gzip
import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.fashion import FASHION
from support.jobs import clean_environment, eventually, is_running

BENCH = Path(__file__).parents[2] / "bench"
sys.path.append(str(BENCH / "peers"))
from workloads import WORKLOADS  # noqa: E402

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
VALID_IMAGES, VALID_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture(scope="session")
def arrays():
    """The start of Fashion-MNIST, in sizes that no batch divides."""

    def read(name, count):
        shape = (count, 28, 28) if "images" in name else (count,)
        with gzip.open(FASHION / f"{name}.gz") as file:
            file.read(4 + 4 * len(shape))
            return np.frombuffer(file.read(int(np.prod(shape))), np.uint8).reshape(shape)

    return {
        name: read(name, 301 if "t10k" in name else 1501)
        for name in (IMAGES, LABELS, VALID_IMAGES, VALID_LABELS)
    }


@pytest.fixture
def data(arrays, tmp_path):
    folder = tmp_path / "mnist"
    folder.mkdir()
    for name, array in arrays.items():
        (folder / name).write_bytes(idx(array))
    return folder


@pytest.fixture
def train(jobs, data):
    """Starts `lockstep train` on the small data set."""

    def start(flags, **options):
        return jobs.start(jobs.command, "train", "--data", data, *flags.split(), **options)

    return start


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def pytorch_score(name, weights, arrays):
    work = WORKLOADS[name]
    model = work.model().eval()
    model.load_state_dict(load_file(weights))
    inputs = (torch.tensor(arrays[VALID_IMAGES])[:, None] / 255 - work.mean[0]) / work.std[0]
    labels = torch.tensor(arrays[VALID_LABELS]).long()
    with torch.no_grad():
        logits = model(inputs)
    return F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).sum().item() / len(labels)


@pytest.mark.parametrize(("name", "lr"), [("mnist-cnn", 0.03), ("mnist-bn", 0.002), ("mnist-mlp", 0.1)])
def test_learns_and_pytorch_gets_the_printed_scores(train, arrays, tmp_path, name, lr):
    output = train(f"{name} --nproc 2 --epochs 2 --batch-size 16 --lr {lr} --out out --json").succeeds()
    epochs = metrics(tmp_path / "out")
    assert [json.loads(line) for line in output.splitlines() if line.startswith("{")] == epochs
    assert [(epoch["epoch"], epoch["valid_samples"]) for epoch in epochs] == [(1, 301), (2, 301)]
    assert epochs[1]["valid_accuracy"] > 0.5 and epochs[1]["train_accuracy"] > 0.5
    best = max(epochs, key=lambda epoch: epoch["valid_accuracy"])
    for file, epoch in (("model", epochs[1]), ("best", best)):
        score = pytorch_score(name, tmp_path / "out" / f"{file}.safetensors", arrays)
        assert score == pytest.approx((epoch["valid_loss"], epoch["valid_accuracy"]), rel=1e-4)


def test_toy_needs_no_data(jobs, tmp_path):
    output = jobs.start(jobs.command, "train", "toy", "--nproc=2", "--epochs=1").succeeds()
    assert re.match(r"epoch 1/1  train loss 1\.\d+  valid loss 1\.\d+  \d+ samples/s\n", output)
    WORKLOADS["toy"].model().load_state_dict(load_file(tmp_path / "runs/toy-1/model.safetensors"))


def test_a_seed_and_global_batch_give_one_model_at_any_rank_count(train, tmp_path):
    for flags in ("--nproc 1 --batch-size 30", "--nproc 3 --batch-size 10", "--batch-size 30 --seed 1"):
        train(f"mnist-mlp --epochs 1 {flags}").succeeds()
    one, three, reseeded = (load_file(tmp_path / f"runs/mnist-mlp-{n}/model.safetensors") for n in (1, 2, 3))
    torch.testing.assert_close(three, one)
    assert not torch.allclose(reseeded["1.weight"], one["1.weight"], atol=1e-2)


def test_gzipped_torchvision_data_under_a_launcher_gives_the_same_bytes(train, jobs, data, tmp_path):
    train("mnist-cnn --epochs 1 --nproc 2 --out own").succeeds()
    raw = tmp_path / "my data é" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for file in data.iterdir():
        (raw / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    flags = ["mnist-cnn", "--epochs=1", "--out=launched", "--data", raw.parents[1]]
    output = jobs.run("--nproc-per-node 2 --no-python", jobs.command, "train", *flags).succeeds()
    assert output.count("train loss") == 1
    own, launched = ((tmp_path / out / "model.safetensors").read_bytes() for out in ("own", "launched"))
    assert own == launched


def test_two_hosts_train_the_model_of_one(train, jobs, hosts, data, tmp_path):
    nodes = hosts(2)
    flags = ["train", "mnist-bn", "--data", data, "--epochs=1", "--batch-size=32", "--out=apart"]
    job = f"--nnodes 2 --nproc-per-node 2 --master-addr {nodes[0].address} --no-python --node-rank"
    for launcher in [jobs.run(f"{job} {i}", jobs.command, *flags, host=node) for i, node in enumerate(nodes)]:
        launcher.succeeds()
    assert nodes[1].bytes_sent() > 10**6
    train("mnist-bn --epochs 1 --batch-size 32 --nproc 4 --out together").succeeds()
    apart, together = (load_file(tmp_path / out / "model.safetensors") for out in ("apart", "together"))
    torch.testing.assert_close(apart, together)


def test_bad_input_under_a_launcher_is_said_once(jobs):
    output = jobs.run("--nproc-per-node 2 --no-python", jobs.command, "train", "nonesuch").fails()
    assert output.count("\nlockstep: there is no model") + output.startswith("lockstep: there is no") == 1


def damage_checksum(plain):
    packed = bytearray(gzip.compress(plain))
    packed[-6] ^= 1
    return bytes(packed)


DAMAGE = {
    "has no t10k-labels-idx1-ubyte": (VALID_LABELS, None),
    f"{IMAGES} is truncated": (IMAGES, lambda plain: plain[:-1]),
    f"{LABELS} is truncated": (LABELS, lambda plain: gzip.compress(plain)[:-4]),
    f"{VALID_IMAGES} is truncated": (VALID_IMAGES, lambda plain: b""),
    f"{IMAGES} is corrupt": (IMAGES, damage_checksum),
    "is longer than its header says": (LABELS, lambda plain: plain + b"\0"),
    "is not an IDX file of images": (IMAGES, lambda plain: b"<html>404 Not Found</html>"),
    "4294967295 x 4294967295 x 28": (
        IMAGES,
        lambda plain: gzip.compress(plain[:4] + b"\xff" * 8 + plain[12:99]),
    ),
    "has 7 labels, but": (LABELS, lambda plain: idx(np.zeros(7, np.uint8))),
    "gives sample 1500 the label 10": (LABELS, lambda plain: plain[:-1] + b"\x0a"),
    "t10k images of 4 x 4": (VALID_IMAGES, lambda plain: idx(np.zeros((301, 4, 4), np.uint8))),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_data_file_gets_one_message_and_leaves_nothing(train, data, tmp_path, message):
    name, damage = DAMAGE[message]
    plain = (data / name).read_bytes()
    (data / name).unlink()
    if damage:
        (data / name).write_bytes(damage(plain))
    [line] = train("mnist-mlp --nproc 2").fails(2).splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("resnet9000", "choose one of mnist-cnn"),
        ("mnist-mlp --nproc 0", "--nproc"),
        ("mnist-mlp --epochs 1.5", "--epochs"),
        ("mnist-mlp --batch-size=-4", "--batch-size"),
        ("mnist-mlp --lr nan", "--lr"),
        ("mnist-mlp --nonesuch", "--nonesuch"),
        (f"mnist-mlp --out mnist/{LABELS}", "cannot make the folder"),
        ("mnist-mlp --nproc 2 --lr 1e30", "is not finite"),
    ],
)
def test_a_senseless_flag_gets_one_message(train, flags, message):
    [line] = train(flags).fails().splitlines()
    assert message in line


def test_never_overwrites_an_earlier_run(train, tmp_path):
    train("mnist-mlp --epochs 1 --out out").succeeds()
    before = contents(tmp_path / "out")
    assert "holds an earlier run" in train("mnist-mlp --epochs 1 --out out --seed 1").fails(2)
    assert contents(tmp_path / "out") == before


def test_refuses_the_folder_of_a_live_run_but_not_of_one_that_wrote_nothing(train, jobs, tmp_path):
    slow = jobs.start(jobs.command, "train", "mnist-cnn", "--data", FASHION, "--batch-size=1", "--out=out")
    processes = eventually(lambda: psutil.Process(slow.process.pid).children(recursive=True), "its ranks")
    assert "another run is writing" in train("mnist-mlp --out out").fails(2)
    slow.signal(signal.SIGKILL)
    slow.fails()
    eventually(lambda: not any(is_running(each.pid) for each in processes), "its end")
    train("mnist-mlp --epochs 1 --out out").succeeds()


@pytest.mark.parametrize("fault", ["interrupt", "dead rank"])
def test_every_rank_ends_and_the_saved_weights_are_whole(train, tmp_path, fault):
    run = train("mnist-mlp --nproc 3 --epochs 1000000 --out out", start_new_session=True)
    run.says("epoch 2/")
    processes = psutil.Process(run.process.pid).children(recursive=True)
    ranks = [each for each in processes if not each.children()]
    assert len(ranks) == 3
    if fault == "interrupt":
        os.killpg(run.process.pid, signal.SIGINT)
        assert "lockstep:" not in run.fails(-signal.SIGINT)
    else:
        ranks[1].kill()
        assert len(re.findall(r"lockstep: rank \d.*SIGKILL", run.fails(1))) == 1
    eventually(lambda: not any(is_running(each.pid) for each in processes), "every process to end")
    WORKLOADS["mnist-mlp"].model().load_state_dict(load_file(tmp_path / "out/model.safetensors"))


def test_a_terminal_gets_one_bar_that_fits_it(command, data, tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 76, 0, 0))
    flags = [command, "train", "mnist-cnn", "--data", data, "--nproc=2", "--epochs=1"]
    with subprocess.Popen(
        flags, cwd=tmp_path, stdout=terminal, stderr=terminal, env=clean_environment()
    ) as run:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # the terminal's other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    _, *bars, rest = shown.decode().split("\r\033[K")
    assert run.returncode == 0 and bars and rest.startswith("epoch 1/1  train loss")
    assert re.fullmatch(r"epoch 1/1 \[=* *\] +\d+%  loss [\d.]+  \d+ samples/s  \d+:\d\d left", bars[0])
    assert all(len(bar) < 76 and "\n" not in bar for bar in bars)


def test_a_log_gets_a_plain_line_after_ten_seconds(jobs, tmp_path):
    run = jobs.start(jobs.command, "train", "mnist-cnn", "--data", FASHION, "--batch-size=1", "--out=out")
    journal = tmp_path / "out/journal.jsonl"
    eventually(lambda: journal.exists() and '"loss"' in journal.read_text(), "the first step")
    # However fast the machine, the epoch then lasts long enough.
    run.signal(signal.SIGTSTP)
    time.sleep(10)
    run.signal(signal.SIGCONT)
    run.says("left\n")
    assert re.search(r"^epoch 1/10 +\d+%  loss [\d.]+  \d+ samples/s  [\d:]+ left$", run.output, re.M)
    assert not {"\r", "\033"} & set(run.log.read_bytes().decode())


def test_bench_prints_the_keys_of_its_peer(jobs, data):
    for file in data.iterdir():
        with file.open("rb") as plain, gzip.open(f"{file}.gz", "wb") as packed:
            shutil.copyfileobj(plain, packed)
    flags = ["mnist-mlp", "--data", data.parent, "--seconds=0.05"]
    ours = jobs.start(jobs.command, "bench", "train", *flags, "--nproc=2", "--json").succeeds()
    theirs = jobs.run("--nproc-per-node 2", BENCH / "peers/train_ddp.py", *flags).succeeds()
    ours, theirs = (json.loads(re.search(r"^\{.*", output, re.M)[0]) for output in (ours, theirs))
    assert list(ours) == list(theirs)
    assert ours["samples_per_second"] == pytest.approx(2 * 64 * 1000 / ours["step_ms"], rel=0.01)
