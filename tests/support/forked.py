"""Runs a test function on forked ranks of the lockstep back end."""

import functools
import inspect
import multiprocessing
import os
import time
import traceback
from datetime import timedelta

import lockstep  # noqa: F401
import torch
import torch._dynamo  # Optimizers import it: once here, instead of once a rank.
import torch.distributed as dist


def _be_rank(body, rank, size, folder, timeout, errors):
    try:
        torch.set_num_threads(1)
        os.chdir(folder)
        address = f"file://{folder}/store"
        dist.init_process_group("lockstep", address, timedelta(seconds=timeout), size, rank)
        body(rank, size)
    except BaseException:
        errors.put(f"rank {rank}: {traceback.format_exc()[-3000:]}")
    os._exit(0)


def on_ranks(size, timeout=60, victim=None):
    """Decorates `test(rank, size)`. The ranks run in an empty folder, and `victim` must not return."""

    def decorate(body):
        @functools.wraps(body)
        def test(tmp_path):
            fork = multiprocessing.get_context("fork")
            errors = fork.SimpleQueue()
            ranks = [
                fork.Process(target=_be_rank, args=(body, r, size, tmp_path, timeout, errors))
                for r in range(size)
            ]
            for process in ranks:
                process.start()
            deadline = time.monotonic() + 120
            for process in [process for rank, process in enumerate(ranks) if rank != victim]:
                process.join(deadline - time.monotonic())
            for process in ranks:
                process.kill()
                process.join()
            assert errors.empty(), errors.get()
            assert [process.exitcode for process in ranks] == [-9 if r == victim else 0 for r in range(size)]

        test.__signature__ = inspect.signature(test, follow_wrapped=False)
        return test

    return decorate


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
