"""Times `lockstep run` beside torchrun, in alternation: start, restart, memory, and 64 workers.

Both launch the same shell script, whose own start takes about a millisecond, so the times are the launchers'.
torchrun runs with its defaults, and tuned to look at its workers every millisecond.
"""

import argparse
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

WORKER = ["--no-python", "sh", "-c", "read pid rest </proc/self/stat; echo $pid; exec sleep 600"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
START, RESTART, MEMORY = "2 workers start (ms)", "killed worker is replaced (ms)", "resident memory (MiB)"
# Ratios to torchrun with its defaults.
TARGETS = {START: 4, RESTART: 4, MEMORY: 3}


class Job:
    """A launcher whose workers each print their process id."""

    def __init__(self, process: "subprocess.Popen[bytes]", workers: int) -> None:
        self.process, self.workers = process, workers

    def next_workers(self) -> list[int]:
        assert self.process.stdout
        return [int(self.process.stdout.readline()) for _ in range(self.workers)]

    def memory(self, workers: list[int]) -> float:
        launcher = psutil.Process(self.process.pid)
        family = [launcher, *launcher.children(recursive=True)]
        return float(sum(member.memory_info().rss for member in family if member.pid not in workers)) / 2**20


@contextmanager
def launched(launcher: list[str], workers: int) -> Iterator[Job]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--nproc-per-node={workers}", "--max-restarts=100", f"--master-port={port}"]
    command = [*launcher, *flags, *WORKER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield Job(process, workers)
        finally:
            process.terminate()


def milliseconds_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3


def measure(launcher: list[str]) -> dict[str, float]:
    start = time.perf_counter()
    with launched(launcher, 2) as job:
        workers = job.next_workers()
        figures = {START: milliseconds_since(start)}
        time.sleep(0.8)  # `lockstep run` loads LibTorch after the start, and that memory counts.
        memory, restarts = job.memory(workers), []
        for _ in range(5):
            time.sleep(random.uniform(0.1, 0.2))  # At any point in torchrun's round of checks.
            start = time.perf_counter()
            os.kill(workers[0], signal.SIGKILL)
            workers = job.next_workers()
            restarts.append(milliseconds_since(start))
        figures |= {RESTART: statistics.median(restarts), MEMORY: memory}

    start = time.perf_counter()
    with launched(launcher, 64) as job:
        workers = job.next_workers()
        figures["64 workers start (ms)"] = milliseconds_since(start)
        time.sleep(0.5)
        start = time.perf_counter()
    figures["64 workers stop (ms)"] = milliseconds_since(start)
    if any(map(psutil.pid_exists, workers)):
        sys.exit(f"workers outlived {' '.join(launcher)}")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", default=str(Path(__file__).parents[1] / "build/bin/lockstep"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    launchers = [[arguments.lockstep, "run"], TORCHRUN, [*TORCHRUN, "--monitor-interval=0.001"]]
    rounds = [[measure(launcher) for launcher in launchers] for _ in range(arguments.rounds)]

    print(f"{'':32}{'lockstep':>10}{'torchrun':>10}{'ratio':>7}{'tuned':>10}{'ratio':>7}{'target':>8}")
    for name in rounds[0][0]:
        line = f"{name:32}{statistics.median(sides[0][name] for sides in rounds):10.1f}"
        for peer in (1, 2):
            line += f"{statistics.median(sides[peer][name] for sides in rounds):10.1f}"
            line += f"{statistics.median(sides[peer][name] / sides[0][name] for sides in rounds):7.1f}"
        print(f"{line}{TARGETS.get(name, ''):>8}")


if __name__ == "__main__":
    main()
