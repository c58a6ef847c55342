"""Times `lockstep bench train` and tuned PyTorch in turns, and prints the medians of their ratios.

PyTorch runs twice: as DDP on as many ranks, and as one process with all the cores and the whole batch. Memory
is the peak PSS of all Lockstep's processes, and of DDP's ranks without torchrun. Reading it takes time, so it
has a run of its own. With --python, Lockstep is timed through Python, on any model of peers/. On a GPU
the peers are a CUDA graph captured by hand, without and with torch.compile.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

HERE = Path(__file__).resolve().parent
WORKLOADS = ["mnist-cnn", "mnist-bn", "mnist-mlp", "toy", "resnet18", "gpt"]

# Without these, page faults can double PyTorch's step.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8589934592",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass
class Side:
    command: list[str]
    environment: dict[str, str]
    count_launcher: bool = False

    def start(self, arguments: list[str]) -> subprocess.Popen[str]:
        environment = {**os.environ, **self.environment}
        return subprocess.Popen(self.command + arguments, env=environment, stdout=subprocess.PIPE, text=True)

    def step_ms(self, arguments: list[str]) -> float:
        return finish(self.start(arguments))

    def peak_mib(self, arguments: list[str]) -> float:
        process, peak = self.start(arguments), 0
        launcher = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                counted = launcher.children(recursive=True) + [launcher] * self.count_launcher
                peak = max(peak, sum(each.memory_full_info().pss for each in counted))
            time.sleep(0.05)
        finish(process)
        return peak / 2**20


def finish(process: subprocess.Popen[str]) -> float:
    output = process.communicate()[0]
    if process.returncode != 0:
        sys.exit(f"{process.args!r} failed with status {process.returncode}")
    return float(json.loads(output.splitlines()[-1])["step_ms"])


def pytorch(ranks: int, threads: int, batch_factor: int, flags: list[str]) -> Side:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    script = [str(HERE / "peers" / "train_ddp.py"), f"--batch-factor={batch_factor}", *flags]
    return Side(torchrun + script, {**TUNED_MALLOC, "OMP_NUM_THREADS": str(threads)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/ and cifar10/")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of timed steps in each run")
    parser.add_argument("--lockstep", default=str(HERE.parent / "build" / "bin" / "lockstep"))
    parser.add_argument("--python", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--no-memory", action="store_true")
    args = parser.parse_args()

    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or sys.maxsize)
    threads = max(1, cores // args.nproc)
    command = [args.lockstep, "bench", "train", "--json", f"--nproc={args.nproc}"]
    command += ["--precision=bf16"] * args.bf16
    flags = ["--bf16"] * args.bf16
    ours = Side(command, {"OMP_NUM_THREADS": str(threads)}, count_launcher=True)
    if args.python:
        ours = Side(pytorch(args.nproc, threads, 1, [*flags, "--mode=lockstep"]).command, ours.environment)
    peers = {
        "DDP": pytorch(args.nproc, threads, 1, flags),
        "One process": pytorch(1, cores, args.nproc, flags),
    }
    weighed = {"Lockstep": ours, "DDP": peers["DDP"]}
    if args.device == "cuda":
        peers = {
            mode: pytorch(args.nproc, threads, 1, [*flags, f"--mode={mode}"]) for mode in ("graphed", "both")
        }
    if args.device == "cuda" or args.no_memory:
        weighed = {}

    titles = ["Workload", "Lockstep, ms", *(title for name in peers for title in (f"{name}, ms", "Ratio"))]
    titles += [f"{name}, MiB" for name in weighed]
    print("|", " | ".join(titles), "|\n" + "| --- " * len(titles) + "|", flush=True)
    for workload in args.workloads:
        arguments = [workload, f"--data={args.data}", f"--seconds={args.seconds}", f"--device={args.device}"]
        memory = [side.peak_mib(arguments) for side in weighed.values()]
        first, second = peers.values()
        rounds = [[side.step_ms(arguments) for side in (first, ours, second)] for _ in range(args.rounds)]
        cells = [f"`{workload}`", f"{median(times[1] for times in rounds):.4g}"]
        for peer in (0, 2):
            cells.append(f"{median(times[peer] for times in rounds):.4g}")
            cells.append(f"{median(times[peer] / times[1] for times in rounds):.2f}")
        print("|", " | ".join(cells + [f"{mib:.0f}" for mib in memory]), "|", flush=True)


if __name__ == "__main__":
    main()
