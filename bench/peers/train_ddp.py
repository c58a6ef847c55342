"""Steady training speed of well-tuned PyTorch.

    torchrun --standalone --nproc-per-node 2 train_ddp.py mnist-cnn --data DIR

The data is held as tensors and transformed a batch at a time. Models are channels-last, the optimizer is
fused, gradients are bucket views, the graph is static, and no step reads a value. bench/train.py also tunes
malloc for it. On a GPU, "graphed" captures the whole step as a CUDA graph, and "both" compiles it first. The
mode "lockstep" gives the same model and batches to Lockstep's TrainStep.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from other_models import OTHER_MODELS
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from workloads import WORKLOADS, Samples, Workload

Step = Callable[[], Tensor]
MODELS = WORKLOADS | OTHER_MODELS


def batches(samples: Samples, work: Workload, stages: int = 1, device: str = "cpu") -> Callable[[], Samples]:
    x, y = (tensor.to(device) for tensor in samples)
    order = torch.randperm(len(y))[dist.get_rank() // stages :: dist.get_world_size() // stages].to(device)
    cursor = torch.arange(work.batch, device=device)
    if x.dtype == torch.uint8:
        x = (F.pad(x, (4,) * 4) if work.augment else x).permute(0, 2, 3, 1).contiguous()
    side = torch.arange(32, device=device)
    scale = 1 / (255 * torch.tensor(work.std, device=device))
    shift = -torch.tensor(work.mean, device=device) * 255 * scale

    def next_batch() -> Samples:
        picked = order[cursor]
        cursor.add_(work.batch).remainder_(len(order))
        if work.augment:
            top, left = torch.randint(9, (2, work.batch, 1), device=device)
            rows, columns = (
                top + side,
                left + torch.where(torch.rand(work.batch, 1, device=device) < 0.5, 31 - side, side),
            )
            inputs = x[picked[:, None, None], rows[:, :, None], columns[:, None, :]]
        else:
            inputs = x.index_select(0, picked)
        if inputs.dtype == torch.uint8:
            inputs = torch.addcmul(shift, inputs.float(), scale).permute(0, 3, 1, 2)
        return inputs, y.index_select(0, picked)

    return next_batch


def captured(step: Step) -> Step:
    for _ in range(12):  # as DDP needs before a capture
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = step()

    def launch() -> Tensor:
        graph.replay()
        return loss

    return launch


def build_step(work: Workload, args: argparse.Namespace) -> Step:
    model = work.model()
    next_batch = batches(work.data(args.data), work, device=args.device)
    model = model.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if args.mode == "lockstep":
        import lockstep

        own = getattr(lockstep.optim, work.optimizer.__name__)(model.parameters(), **work.options)
        autocast = torch.bfloat16 if args.bf16 else None
        train_step = lockstep.TrainStep(model, own, work.loss, replay=True, autocast=autocast)
        return lambda: train_step(*next_batch())
    if dist.get_world_size() > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    graphed = args.mode in ("graphed", "both")
    capturable = {"capturable": True} if graphed and work.optimizer is torch.optim.AdamW else {}
    optimizer = work.optimizer(model.parameters(), fused=True, **work.options, **capturable)

    def mean_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(args.device, torch.bfloat16, args.bf16, cache_enabled=not graphed):
            return work.loss(model(inputs), targets)

    forward = torch.compile(mean_loss) if args.mode in ("compiled", "both") else mean_loss

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = forward(*next_batch())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return captured(step) if graphed else step


def seconds_for(step: Step, count: int) -> tuple[float, float]:
    """The slowest rank's time for `count` steps, and this rank's last loss."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        loss = step()
    last = loss.item()
    elapsed = torch.tensor(time.perf_counter() - start, device=loss.device)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item(), last


def report(name: str, build: Callable[[], Step], samples: int, args: argparse.Namespace) -> None:
    """Times the step, which takes `samples` on all ranks together."""
    torch.manual_seed(0)
    start = time.perf_counter()
    step = build()
    seconds_for(step, 3)
    warm_up = time.perf_counter() - start
    count = max(2, int(args.seconds / seconds_for(step, 3)[0]))
    seconds, loss = sorted(seconds_for(step, count) for _ in range(3))[1]
    result = {
        "workload": name,
        "mode": args.mode,
        "bf16": args.bf16,
        "ranks": dist.get_world_size(),
        "step_ms": round(1e3 * seconds / count, 4),
        "samples_per_second": round(count * samples / seconds),
        "warm_up_s": round(warm_up, 1),
        "loss": round(loss, 3),
    }
    if dist.get_rank() == 0:
        print(json.dumps(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=MODELS)
    parser.add_argument(
        "--mode", default="tuned", choices=["tuned", "compiled", "graphed", "both", "lockstep"]
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/ and cifar10/")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--batch-factor", type=int, default=1, help="lets one process take N ranks' batch")
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()

    if args.mode == "lockstep":
        import lockstep  # noqa: F401
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.backends.cudnn.benchmark = True
    dist.init_process_group(
        "lockstep" if args.mode == "lockstep" else "nccl" if args.device == "cuda" else "gloo"
    )
    for name in args.workloads:
        work = dataclasses.replace(MODELS[name], batch=MODELS[name].batch * args.batch_factor)
        report(name, partial(build_step, work, args), work.batch * dist.get_world_size(), args)
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an interpreter that is shutting down


if __name__ == "__main__":
    main()
