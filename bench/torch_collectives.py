"""Times a torch.distributed back end from Python, by the method of `lockstep bench`. Needs a launcher."""

from __future__ import annotations

import argparse
import importlib
import json
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def bind(operation: str, size: int) -> tuple[torch.Tensor, Callable[[], object]]:
    """The input tensor and the call."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pieces = ranks if operation.endswith(("gather", "scatter", "all-to-all")) else 1
    part = torch.zeros(max(1, size // 4 // pieces))
    whole = torch.zeros(len(part) * pieces)
    other = torch.zeros_like(whole) if operation == "all-to-all" else whole
    parts = list(whole.chunk(ranks)) if rank == 0 else None

    def ping_pong() -> None:
        if rank == 0:
            dist.send(whole, 1)
        if rank <= 1:
            dist.recv(whole, 1 - rank)
        if rank == 1:
            dist.send(whole, 0)

    calls: dict[str, Callable[[], object]] = {
        "barrier": dist.barrier,
        "broadcast": lambda: dist.broadcast(whole, 0),
        "reduce": lambda: dist.reduce(whole, 0),
        "all-reduce": lambda: dist.all_reduce(whole),
        "gather": lambda: dist.gather(part, parts, 0),
        "scatter": lambda: dist.scatter(part, parts, 0),
        "all-gather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce-scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "all-to-all": lambda: dist.all_to_all_single(other, whole),
        "send-recv": ping_pong,
    }
    return part if operation.endswith("gather") else whole, calls[operation]


def median_micros(operation: str, size: int) -> float:
    tensor, call = bind(operation, size)

    def run(calls: int) -> float:
        seconds = []
        for _ in range(calls):
            tensor.fill_(1)
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        slowest = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return 1e6 * slowest.median().item()

    return run(min(5000, max(7, int(1e5 / run(3))))) / (2 if operation == "send-recv" else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["gloo", "lockstep"])
    parser.add_argument("operations", nargs="+")
    parser.add_argument("--bytes", type=int, nargs="+", required=True)
    args = parser.parse_args()
    if args.backend == "lockstep":
        importlib.import_module("lockstep")
    torch.set_num_threads(1)
    dist.init_process_group(args.backend)
    for operation in args.operations:
        for size in [0] if operation == "barrier" else args.bytes:
            row = {
                "backend": args.backend,
                "operation": operation,
                "ranks": dist.get_world_size(),
                "bytes": size,
            }
            micros = round(median_micros(operation, size), 3)
            if dist.get_rank() == 0:
                print(json.dumps({**row, "us": micros}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
