"""Times whole commands, start-up included, on folders of small JPEG files: hard links to CIFAR-10's."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOCKSTEP = Path(__file__).resolve().parents[1] / "build/bin/lockstep"
TRAIN = "train mnist-mlp --data images --nproc 2"
COMMANDS = {
    "train, 1 epoch": f"{TRAIN} --epochs 1 --out run",
    "train --resume, with nothing left": f"{TRAIN} --epochs 1 --out run --resume",
    "train --trace, 1 epoch": f"{TRAIN} --epochs 1 --out traced --trace",
    "train --dry-run, streamed": f"{TRAIN} --dry-run --cache-mib 0",
    "eval, a tenth of the images": "eval --weights run --data images --nproc 2",
    "predict, a tenth of the images": "predict --weights run images/cat",
    "report": "report run",
    "info": "info",
}


def link_images(source: Path, folder: Path, count: int) -> None:
    classes = list(source.iterdir())
    for each in classes:
        (folder / each.name).mkdir(parents=True)
        for number, image in zip(range(count // len(classes)), itertools.cycle(each.iterdir())):
            os.link(image, folder / each.name / f"{number}.jpg")


def measure(flags: str, folder: str) -> str:
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        command = subprocess.Popen(
            [str(LOCKSTEP), *flags.split()], cwd=folder, stdout=subprocess.DEVNULL, stderr=errors
        )
        _, status, usage = os.wait4(command.pid, 0)
        seconds = time.perf_counter() - start
        errors.seek(0)
        if status != 0:
            sys.exit(errors.read())
    return f"{seconds:6.2f} s {usage.ru_maxrss / 1024:6.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds cifar10/train, with a folder a class")
    parser.add_argument("--images", type=int, default=50_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.data) as folder:
        link_images(args.data / "cifar10/train", Path(folder, "images"), args.images)
        for name, flags in COMMANDS.items():
            print(f"{name:<36}{measure(flags, folder)}", flush=True)


if __name__ == "__main__":
    main()
