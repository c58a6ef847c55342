"""Trains for a long time while ranks and launchers are killed and frozen at random, and checks what is left.

No process may outlive its job, memory and descriptors must not grow, no restart may go back past a
checkpoint, and the weights at the end must be the bytes of an unbroken run.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

FAULTS = ["kill a rank", "freeze a rank", "freeze and kill a rank", "kill the launcher", "stop the job"]


class Soak:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.out = args, folder / "broken"
        self.log = (folder / "log").open("w")
        self.seen: set[psutil.Process] = set()
        # Memory in MiB and descriptors, by process, of launchers and of ranks that are in their stride.
        self.usage: dict[str, dict[int, list[tuple[float, int]]]] = {"launcher": {}, "rank": {}}
        self.launcher = self.start(self.out, 1_000_000)

    def start(self, out: Path, epochs: int) -> psutil.Popen:
        train = [self.args.lockstep, "train", "mnist-mlp", f"--data={self.args.data}", f"--out={out}"]
        train += ["--batch-size=4", f"--epochs={epochs}", "--checkpoint-every=1000", "--resume"]
        run = [self.args.lockstep, "run", "--nproc-per-node=2", "--max-restarts=100000"]
        return psutil.Popen(run + train, stdout=self.log, stderr=subprocess.STDOUT)

    def saved_step(self) -> int:
        saved = self.out.glob("checkpoints/step-*[0-9]")
        return max((int(path.name.split("-")[1]) for path in saved), default=0)

    def ranks(self) -> list[psutil.Process]:
        self.seen.update(family := self.launcher.children(recursive=True))
        return [each for each in family if is_alive(each) and each.name() == "lockstep-torch"]

    def train_on(self, seconds: float) -> None:
        """Returns after that time and a new checkpoint. The ranks stand still for all but a share of it."""
        before, start = self.saved_step(), time.monotonic()
        while time.monotonic() < start + seconds or self.saved_step() == before:
            require(time.monotonic() < start + seconds + 300, "there was no checkpoint for five minutes")
            time.sleep(self.args.share)
            with suppress(psutil.NoSuchProcess):
                if self.saved_step() == before:
                    continue
                ranks = self.ranks()
                for each in [self.launcher, *self.launcher.children(recursive=True)]:
                    kind = "rank" if each in ranks else "launcher"
                    sample = (each.memory_info().rss / 2**20, each.num_fds())
                    self.usage[kind].setdefault(each.pid, []).append(sample)
                freeze(ranks, 1 - self.args.share)

    def inflict(self, fault: str) -> None:
        victim = random.choice(self.ranks())
        if fault.startswith("freeze"):
            freeze([victim], random.uniform(0.1, 5))
        if fault == "freeze and kill a rank":
            victim.suspend()
        if fault.endswith("kill a rank"):
            victim.kill()
        elif fault != "freeze a rank":
            self.end(gently=fault == "stop the job")
            self.launcher = self.start(self.out, 1_000_000)

    def await_start(self, starts: int) -> None:
        """Until then, a new checkpoint may be one that the old ranks had begun."""
        deadline = time.monotonic() + 300
        while len(self.restart_steps()) == starts:
            require(time.monotonic() < deadline, "the job has not started again for five minutes")
            time.sleep(0.1)

    def end(self, gently: bool) -> None:
        self.ranks()
        self.launcher.terminate() if gently else self.launcher.kill()
        self.launcher.wait(120)
        deadline = time.monotonic() + 20
        while survivors := list(filter(is_alive, self.seen)):
            require(time.monotonic() < deadline, f"these have outlived their launcher: {survivors}")
            time.sleep(0.05)

    def check_usage(self) -> None:
        for kind, processes in self.usage.items():
            lives = [samples for samples in processes.values() if len(samples) >= 8]
            require(bool(lives), f"no {kind} lived long enough to show a leak")
            for index, (name, allowed) in enumerate([("MiB", 16), ("descriptors", 2)]):
                ends = [[median(s[index] for s in part) for part in (life[:4], life[-4:])] for life in lives]
                growth = max(late - early for early, late in ends)
                print(f"{kind}s: at most {max(map(max, ends)):.0f} {name}, and {growth:.1f} more in one life")
                require(growth <= allowed, f"a {kind} leaks")

    def check_weights(self) -> None:
        epochs = len((self.out / "metrics.jsonl").read_text().splitlines()) + 2
        unbroken = self.out.with_name("unbroken")
        for out in (self.out, unbroken):
            require(self.start(out, epochs).wait() == 0, f"the run in {out} has failed")
        files = [(out / "model.safetensors").read_bytes() for out in (self.out, unbroken)]
        require(files[0] == files[1], "the weights are not those of an unbroken run")
        print(f"{epochs} epochs and {self.saved_step()} steps end in the bytes of an unbroken run")

    def restart_steps(self) -> list[int]:
        lines = (self.out / "journal.jsonl").read_text().splitlines()
        return [json.loads(line)["step"] for line in lines if '"hosts"' in line and line.endswith("}")]


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def freeze(processes: list[psutil.Process], seconds: float) -> None:
    for process in processes:
        process.suspend()
    time.sleep(seconds)
    for process in processes:
        process.resume()


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"soak failed: {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="in MNIST's format")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--share", type=float, default=1, help="of each second in which the ranks run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lockstep", default=str(Path(__file__).parents[1] / "build/bin/lockstep"))
    args = parser.parse_args()
    random.seed(args.seed)
    shared_files = set(os.listdir("/dev/shm"))
    folder = Path(tempfile.mkdtemp(prefix="lockstep-soak-"))
    print(f"The runs and their log are in {folder}", flush=True)

    soak, faults = Soak(args, folder), Counter[str]()
    try:
        end = time.monotonic() + 60 * args.minutes
        soak.train_on(15)
        while time.monotonic() < end:
            saved, starts = soak.saved_step(), len(soak.restart_steps())
            fault = random.choice([each for each in FAULTS if each not in faults] or FAULTS)
            soak.inflict(fault)
            faults[fault] += 1
            if fault != "freeze a rank":
                soak.await_start(starts)
            soak.train_on(min(random.expovariate(1 / min(15, 2 * args.minutes)), end - time.monotonic()))
            restarts = soak.restart_steps()[starts:]
            require(len(restarts) == (fault != "freeze a rank"), f"'{fault}' gave {len(restarts)} restarts")
            require(all(step >= saved for step in restarts), f"step {saved} was saved, and then lost")
    finally:
        soak.end(gently=False)
    print(", ".join(f"{fault}: {count}" for fault, count in faults.items()))
    print(f"None of {len(soak.seen)} processes outlived its launcher, and no restart lost a checkpoint")
    soak.check_usage()
    soak.check_weights()
    print("New in /dev/shm:", sorted(set(os.listdir("/dev/shm")) - shared_files) or "nothing")


if __name__ == "__main__":
    main()
