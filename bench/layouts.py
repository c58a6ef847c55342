"""Times full sharding beside FSDP2, and a pipeline beside torch.distributed.pipelining, on 2 ranks.

The sides run in turns, on the same global batch, and a ratio is the median of PyTorch's time over Lockstep's.
Memory is measured as in train.py. With --choices, it compares all of Lockstep's strategies on gpt instead.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from statistics import median

from train import HERE, TUNED_MALLOC, Side

RANKS = 2
BATCHES = {"gpt": 4, "resnet18": 64}
# The best for PyTorch. Lockstep balances its own.
SPLITS = {"gpt": "5,3", "resnet18": "7,3"}
THREADS = {"OMP_NUM_THREADS": "1"}


def ours(build: Path, *flags: str) -> Side:
    command = [str(build / "bin" / "lockstep"), "bench", "train", "--json", f"--nproc={RANKS}"]
    return Side([*command, *flags], THREADS, count_launcher=True)


def peer(*flags: str) -> Side:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    return Side([*torchrun, str(HERE / "peers" / "train_layouts.py"), *flags], TUNED_MALLOC | THREADS)


def compare(workload: str, layout: str, args: argparse.Namespace) -> None:
    arguments = [workload, f"--data={args.data}", f"--seconds={args.seconds}"]
    if layout == "full":
        arguments.append(f"--batch-size={BATCHES[workload]}")
        sides = ours(args.build, "--shard=full"), peer("--mode=fsdp")
    else:
        arguments += [f"--batch-size={RANKS * BATCHES[workload]}", "--micro-batches=4"]
        sides = ours(args.build, f"--stages={RANKS}"), peer("--mode=pipeline", f"--split={SPLITS[workload]}")
    cells = [f"`{workload}`", layout]
    if rounds := [[side.step_ms(arguments) for side in sides] for _ in range(args.rounds)]:
        cells += [f"{median(times):.3g}" for times in zip(*rounds, strict=True)]
        cells.append(f"{median(theirs / own for own, theirs in rounds):.2f}")
    if args.memory:
        cells += [f"{side.peak_mib(arguments):.0f}" for side in sides]
    print("|", " | ".join(cells), "|", flush=True)


def choices(args: argparse.Namespace) -> None:
    level_one = str(args.build / "bench" / "level_one_speed")
    sides = {name: Side([level_one, name], {}, True) for name in ("DataParallel", "DistributedDataParallel")}
    pipeline = f"--stages {RANKS} --batch-size {RANKS * BATCHES['gpt']}"
    for flags in ("--shard none", "--shard optimizer", "--shard full", "--shard full --recompute", pipeline):
        sides[flags] = ours(args.build, "gpt", f"--seconds={args.seconds}", *flags.split())
    print("| Strategy | Step, ms | MiB |\n| --- | --- | --- |")
    for name, side in sides.items():
        step = median(side.step_ms([]) for _ in range(args.rounds))
        print(f"| `{name}` | {step:.3g} | {side.peak_mib([]):.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(BATCHES), help=f"default: {' '.join(BATCHES)}")
    parser.add_argument("--data", type=Path, default=Path(), help="holds cifar10/")
    parser.add_argument("--layouts", nargs="+", default=["full", "pipeline"], choices=["full", "pipeline"])
    parser.add_argument("--choices", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of timed steps in each run")
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    args = parser.parse_args()

    if args.choices:
        return choices(args)
    columns = ["Workload", "Layout"] + ["Lockstep, ms", "PyTorch, ms", "Ratio"] * (args.rounds > 0)
    columns += ["Lockstep, MiB", "PyTorch, MiB"] * args.memory
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|", flush=True)
    for workload in args.workloads:
        for layout in args.layouts:
            compare(workload, layout, args)


if __name__ == "__main__":
    main()
