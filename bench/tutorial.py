"""Times the loop of examples/python/with_lockstep.py and `lockstep bench train` in turns."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
WORKLOADS = ["mnist-cnn", "mnist-bn", "mnist-mlp", "toy", "resnet18", "gpt"]


def be_rank(name: str, data: Path, seconds: float) -> None:
    sys.path.append(str(HERE / "peers"))
    import lockstep
    import torch
    from train_ddp import seconds_for
    from workloads import WORKLOADS

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    work = WORKLOADS[name]
    dataset: Any
    if name in ("toy", "gpt"):
        dataset = torch.utils.data.TensorDataset(*work.data(data))
    else:
        augment = lockstep.data.Transform(crop="random", size=32, padding=4, flip=True)
        transform = augment if work.augment else lockstep.data.Transform()
        folder = data / ("cifar10" if work.augment else "mnist")
        dataset = lockstep.data.open(folder, mean=work.mean, std=work.std, train=transform).train
    sampler = torch.utils.data.DistributedSampler[Any](dataset)
    loader = lockstep.Loader(dataset, work.batch, sampler=sampler, drop_last=True)
    model = work.model()
    optimizer = getattr(lockstep.optim, work.optimizer.__name__)(model.parameters(), **work.options)
    step = lockstep.TrainStep(model, optimizer, work.loss, replay=True)

    def train() -> Iterator[torch.Tensor]:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            for inputs, targets in loader:
                yield step(inputs, targets)

    advance = train().__next__
    seconds_for(advance, 3)
    count = max(2, int(seconds / seconds_for(advance, 3)[0]))
    elapsed = median(seconds_for(advance, count)[0] for _ in range(3))
    if torch.distributed.get_rank() == 0:
        print(json.dumps({"step_ms": 1e3 * elapsed / count}), flush=True)
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/ and cifar10/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of timed steps in each run")
    args = parser.parse_args()
    if "RANK" in os.environ:
        return be_rank(args.workloads[0], args.data, args.seconds)

    command = str(HERE.parent / "build" / "bin" / "lockstep")
    sides = [
        [command, "bench", "train", "--json", "--nproc=2"],
        [command, "run", "--nproc-per-node=2", sys.executable, __file__],
    ]
    print("| Workload | C++, ms | Python, ms | Ratio |\n| --- | --- | --- | --- |", flush=True)
    for name in args.workloads:
        arguments = [name, f"--data={args.data}", f"--seconds={args.seconds}"]
        rounds = [
            [json.loads(subprocess.check_output(side + arguments))["step_ms"] for side in sides]
            for _ in range(args.rounds)
        ]
        cpp, python = map(median, zip(*rounds, strict=True))
        print(f"| `{name}` | {cpp:.3g} | {python:.3g} | {median(b / a for a, b in rounds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
