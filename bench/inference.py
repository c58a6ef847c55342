"""Times a forward pass in evaluation mode under a Replayer and in tuned PyTorch, in turns, on one thread.

Both run a channels-last model in inference mode, on Lockstep's allocator, which spares them page faults.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import lockstep
import torch


def milliseconds(forward: Callable[[torch.Tensor], object], inputs: torch.Tensor, seconds: float) -> float:
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        forward(inputs)
        calls += 1
    return 1e3 * (time.perf_counter() - start) / calls


@torch.inference_mode()
def main() -> None:
    sys.path.append(str(Path(__file__).parent / "peers"))
    from train_ddp import MODELS, batches

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/ and cifar10/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "lockstep", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    print("| Model | Lockstep, ms | PyTorch, ms | Ratio |\n" + "| --- " * 4 + "|")
    for name in args.models:
        work = MODELS[name]
        model = work.model().to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        inputs = batches(work.data(args.data), work)()[0]
        sides = [lockstep.Replayer(model), model]
        for side in sides * 2:
            side(inputs)
        rounds = [[milliseconds(side, inputs, args.seconds) for side in sides] for _ in range(args.rounds)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        print(
            f"| `{name}` | {ours:.3g} | {theirs:.3g} | {median(b / a for a, b in rounds):.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
