"""Times each feature of the Python package beside PyTorch's, on 2 ranks and models with little arithmetic.

A model is LAYERSxWIDTH: that many linear layers, so twice as many tensors. The sides run in turns in the same
processes, and PyTorch's has Gloo, fused AdamW, bucket views and Lockstep's allocator.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import lockstep
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

RANKS = 2
Job = Callable[[], object]


class Features:
    """Each public method gives Lockstep's job and then PyTorch's."""

    def __init__(self, layers: int, width: int) -> None:
        self._plain = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self._batch = torch.randn(4, width), torch.randint(width, (4,))

    def wrap(self) -> tuple[Job, Job]:
        return self._step, self._torch_step

    def ddp(self) -> tuple[Job, Job]:
        model = lockstep.DistributedDataParallel(self._model())
        return self._loop(model, lockstep.optim.AdamW(model.parameters())), self._torch_step()

    def step(self) -> tuple[Job, Job]:
        return self._step(), self._torch_step()

    def clip(self) -> tuple[Job, Job]:
        return self._step(max_grad_norm=1), self._torch_step(max_grad_norm=1)

    def accumulate(self) -> tuple[Job, Job]:
        call = self._step(accumulate=4)
        return lambda: [call() for _ in range(4)], self._torch_step(accumulate=4)

    def shard(self) -> tuple[Job, Job]:
        model = self._model()
        for unit in [*model, model]:
            fully_shard(unit)
        return self._step(shard="full"), self._loop(model, torch.optim.AdamW(model.parameters(), fused=True))

    def optimizer(self) -> tuple[Job, Job]:
        return self._trained(lockstep.optim)[1].step, self._trained(torch.optim)[1].step

    def state_dict(self) -> tuple[Job, Job]:
        ours, theirs = self._trained(lockstep.optim)[1], self._trained(torch.optim)[1]
        return (lambda: ours.load_state_dict(ours.state_dict())), (
            lambda: theirs.load_state_dict(copy.deepcopy(theirs.state_dict()))
        )

    def save(self) -> tuple[Job, Job]:
        return self._checkpoints()[0]

    def resume(self) -> tuple[Job, Job]:
        saves, resumes = self._checkpoints()
        for save in saves:
            save()
        return resumes

    def _model(self) -> nn.Sequential:
        return copy.deepcopy(self._plain)

    def _step(self, **options: Any) -> Job:
        model = self._model()
        step = lockstep.TrainStep(model, lockstep.optim.AdamW(model.parameters()), **options)
        return lambda: step(*self._batch)

    def _torch_step(self, **options: Any) -> Job:
        model = nn.parallel.DistributedDataParallel(self._model(), gradient_as_bucket_view=True)
        return self._loop(model, torch.optim.AdamW(model.parameters(), fused=True), **options)

    def _loop(
        self, model: Any, optimizer: torch.optim.Optimizer, accumulate: int = 1, max_grad_norm: float = 0
    ) -> Job:
        def run() -> None:
            optimizer.zero_grad()
            for left in reversed(range(accumulate)):
                with model.no_sync() if left else contextlib.nullcontext():
                    F.cross_entropy(model(self._batch[0]), self._batch[1]).backward()
            if max_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm, foreach=True)
            optimizer.step()

        return run

    def _trained(self, package: Any) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = self._model()
        optimizer = package.AdamW(model.parameters(), fused=True)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        return model, optimizer

    def _checkpoints(self) -> tuple[tuple[Job, Job], tuple[Job, Job]]:
        """Both sides' files are on disk when a save ends."""
        model = self._model()
        optimizer = lockstep.optim.AdamW(model.parameters())
        step = lockstep.TrainStep(model, optimizer)
        step(*self._batch)
        if dist.get_rank() == 0:
            shutil.rmtree("checkpoints", ignore_errors=True)
        dist.barrier()
        checkpoints, steps = lockstep.Checkpointer("checkpoints", model, optimizer, keep=1), itertools.count()
        parts: tuple[Any, ...] = self._trained(torch.optim)

        def save() -> object:
            checkpoints.save(next(steps))
            checkpoints.wait()
            return step

        def torch_save() -> None:
            if dist.get_rank() == 0:
                with open("state.pt", "wb") as file:
                    torch.save([part.state_dict() for part in parts], file)
                    os.fsync(file)
            dist.barrier()

        def torch_load() -> None:
            for part, state in zip(parts, torch.load("state.pt"), strict=True):
                part.load_state_dict(state)

        return (save, torch_save), (lambda: (checkpoints.resume(), step), torch_load)


def time_in_turns(jobs: tuple[Job, Job], seconds: float) -> Iterator[list[float]]:
    """Milliseconds, for at least five rounds."""
    deadline = time.perf_counter() + seconds
    for count in itertools.count(1):
        times = []
        for job in jobs:
            lockstep.init().barrier()
            start = time.perf_counter()
            job()
            times.append(1e3 * (time.perf_counter() - start))
        yield times
        dist.broadcast(is_over := torch.tensor(count >= 5 and time.perf_counter() > deadline), 0)
        if is_over:
            return


def run(rank: int, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=RANKS)
    lockstep._C.use_caching_allocator()
    for name in args.features:
        cells = [name]
        for model in args.models:
            jobs = getattr(Features(*map(int, model.split("x"))), name)()
            ours, theirs = map(median, zip(*time_in_turns(jobs, args.seconds), strict=True))
            cells.append(f"{ours:.3g} / {theirs:.3g}")
            del jobs
        if rank == 0:
            print("|", " | ".join(cells), "|", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=[name for name in vars(Features) if name[0] != "_"])
    parser.add_argument("--models", nargs="+", default=["100x16", "1000x16", "2x1000", "2x3200"])
    parser.add_argument("--seconds", type=float, default=0.3)
    args = parser.parse_args()
    print("| Lockstep / PyTorch, ms |", " | ".join(args.models), "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        torch.multiprocessing.start_processes(run, (args,), RANKS, start_method="fork")


if __name__ == "__main__":
    main()
