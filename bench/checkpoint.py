"""Times how long a checkpoint of ResNet-18 and AdamW pauses training, beside torch.save, in alternation.

torch.save gets its best case: one process, a new file each time, and no sync to disk.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from safetensors.torch import save_file

PROGRAM = Path(__file__).parents[1] / "build" / "bench" / "checkpoint_pause"
TARGET = 5


def torch_save(model: torch.nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> float:
    start = time.perf_counter()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    elapsed = time.perf_counter() - start
    path.unlink()
    return 1e3 * elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    args = parser.parse_args()

    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3, 32, 32)).sum().backward()
    optimizer.step()
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            folder = Path(name)
            theirs = statistics.median(torch_save(model, optimizer, folder / "peer.pt") for _ in range(5))
            save_file(model.state_dict(), folder / "weights")
            command = [PROGRAM, folder / "weights", folder / "checkpoints", str(args.nproc)]
            lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
            pauses, totals = zip(*(map(float, line.split()) for line in lines), strict=True)
            pause = statistics.median(pauses)
            rounds.append((theirs, pause, theirs / pause, pauses[0], statistics.median(totals)))
    theirs, pause, ratio, first, total = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"torch.save pauses {theirs:.1f} ms, and Lockstep {pause:.1f} ms: {ratio:.1f} times (target {TARGET})"
    )
    print(f"Lockstep's first save pauses {first:.1f} ms. A save is synced to disk after {total:.0f} ms")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
