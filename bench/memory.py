"""Trains a large model in several layouts under a memory limit, and compares its memory with --dry-run's.

A run is a whole `lockstep train`: building, two steps, validation, a checkpoint and the saved weights. Memory
is PSS, which counts a shared page once. A job that passes the limit is killed, as by a scheduler.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from train import HERE

LAYOUTS = ["--shard none", "--shard optimizer", "--shard full", "--shard full --recompute", "--stages 4"]
MIB = 2**20


def peaks(command: list[str], limit: float) -> tuple[int, int] | None:
    """The peak bytes of the job and of its largest rank, or nothing if it passed the limit."""
    job = rank = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [launcher, *launcher.children(recursive=True)]
                sizes = [each.memory_full_info().pss for each in processes]
                job, rank = max(job, sum(sizes)), max(rank, *sizes)
                if job > limit:
                    for each in processes:
                        each.kill()
                    return None
            time.sleep(0.05)
        if launcher.returncode != 0:
            raise SystemExit(launcher.communicate()[1])
    return job, rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layout", action="append", help=f"flags, after '='. Default: {', '.join(LAYOUTS)}")
    parser.add_argument("--model", default="gpt-medium")
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--limit-gib", type=float, default=8)
    parser.add_argument("--lockstep", default=str(HERE.parent / "build" / "bin" / "lockstep"))
    args = parser.parse_args()

    print(
        "| Flags | Rank, expected | Rank, measured | Job, expected | Job, measured |\n" + "| --- " * 5 + "|"
    )
    for layout in args.layout or LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "text")
            text.write_bytes(random.Random(0).randbytes(128 * (2 * args.nproc + 1) + 1))  # two steps
            batch = args.nproc if "--stages" in layout else 1
            command = [
                args.lockstep,
                "train",
                args.model,
                f"--data={text}",
                f"--out={folder}/run",
                "--epochs=1",
            ]
            command += [f"--nproc={args.nproc}", f"--batch-size={batch}", *layout.split()]
            plan = subprocess.check_output([*command, "--dry-run", "--json"], text=True)
            ranks = [json.loads(line) for line in plan.splitlines()]
            measured = peaks(command, args.limit_gib * 1024 * MIB)
        program, own = ranks[0]["program"], [rank["memory"] for rank in ranks]
        job, rank = (f"{size / MIB:.0f}" for size in measured) if measured else ("killed", "")
        expected_job, expected_rank = (sum(own) + program) / MIB, (max(own) + program / len(own)) / MIB
        print(f"| `{layout}` | {expected_rank:.0f} | {rank} | {expected_job:.0f} | {job} |", flush=True)


if __name__ == "__main__":
    main()
