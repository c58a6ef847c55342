"""Steady training speed of well-tuned FSDP2 and torch.distributed.pipelining, on Gloo.

    torchrun --standalone --nproc-per-node 2 train_layouts.py gpt --mode fsdp --data DIR

Data, optimizer and timing are those of train_ddp.py. Units and stages are made of the parts that Lockstep's
models have. FSDP2 takes only contiguous weights, so there the images alone are channels-last.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from train_ddp import Step, batches, report
from workloads import WORKLOADS, Gpt, Workload


class Embed(nn.Module):
    def __init__(self, model: Gpt) -> None:
        super().__init__()
        self.tokens, self.positions = model.tokens, model.positions

    def forward(self, x: Tensor) -> Any:
        return self.tokens(x) + self.positions


def parts_of(model: Any) -> list[nn.Module]:
    if isinstance(model, Gpt):
        head = nn.Linear(1, 1, bias=False)
        head.weight = model.tokens.weight
        return [Embed(model), *model.blocks, nn.Sequential(model.norm, head)]
    stem = nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool)
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return [stem, *blocks, nn.Sequential(model.avgpool, nn.Flatten(), model.fc)]


def fsdp_step(work: Workload, args: argparse.Namespace) -> Step:
    model = work.model()
    next_batch = batches(work.data(args.data), work)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in parts_of(model)[1:-1]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = work.optimizer(model.parameters(), fused=True, **work.options)

    def step() -> Tensor:
        optimizer.zero_grad()
        inputs, targets = next_batch()
        loss = work.loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


class Permute(nn.Module):
    """Lets a channels-last tensor travel as the contiguous one that Gloo needs, with no copy."""

    def __init__(self, order: tuple[int, ...]) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order) if x.dim() == 4 else x


def pipeline_step(work: Workload, args: argparse.Namespace) -> Step:
    rank, stages = dist.get_rank(), dist.get_world_size()
    model = work.model().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    next_batch = batches(work.data(args.data), work, stages)
    first = sum(args.split[:rank])
    parts = parts_of(model)[first : first + args.split[rank]]
    before = [Permute((0, 3, 1, 2))] * (rank > 0)
    own = nn.Sequential(*before, *parts, *[Permute((0, 2, 3, 1))] * (rank < stages - 1))
    tied = model.tokens.weight if isinstance(model, Gpt) else None
    ends = dist.new_group([0, stages - 1])
    stage = PipelineStage(own, rank, stages, torch.device("cpu"))
    schedule = Schedule1F1B(stage, args.micro_batches, work.loss)
    optimizer = work.optimizer(own.parameters(), fused=True, **work.options)

    def step() -> Tensor:
        optimizer.zero_grad()
        inputs, targets = next_batch()
        losses = [torch.zeros(())]
        schedule.step(*[inputs] * (rank == 0), target=targets, losses=losses, return_outputs=False)
        if tied is not None and rank in (0, stages - 1):
            dist.all_reduce(tied.grad, group=ends)
        optimizer.step()
        return losses[-1].detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=["gpt", "resnet18", "resnet34", "resnet50"])
    parser.add_argument("--mode", required=True, choices=["fsdp", "pipeline"])
    parser.add_argument("--data", type=Path, required=True, help="holds cifar10/")
    parser.add_argument("--batch-size", type=int, required=True, help="for each replica")
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--split", type=lambda text: [int(count) for count in text.split(",")])
    parser.add_argument("--seconds", type=float, default=3)
    parser.set_defaults(bf16=False)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    work = dataclasses.replace(WORKLOADS[args.workload], batch=args.batch_size)
    build, replicas = (fsdp_step, dist.get_world_size()) if args.mode == "fsdp" else (pipeline_step, 1)
    report(args.workload, partial(build, work, args), work.batch * replicas, args)
    dist.barrier()
    os._exit(0)  # as in train_ddp.py


if __name__ == "__main__":
    main()
