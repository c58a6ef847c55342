"""The torch.distributed back end."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _DistributedBackendOptions
from torch.distributed import distributed_c10d

from lockstep import _C

NAME = "lockstep"


def _create(options: _DistributedBackendOptions, _: object) -> Backend:
    # torchrun keeps its store across restarts, with the keys of the attempt that failed.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", options.store)
    return _C.create_backend(
        store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )


def _admit_to_monitored_barrier() -> None:
    """PyTorch's function refuses every back end but Gloo by name, although this one can serve it."""
    original = distributed_c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        if distributed_c10d._rank_not_in_group(group) or dist.get_backend(group) != NAME:
            original(group, timeout, wait_all_ranks)
            return
        options = dist.BarrierOptions()
        options.asyncOp = False
        if timeout is not None:
            options.timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        _backend_of(group).barrier(options)  # type: ignore[attr-defined]

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def _backend_of(group: dist.ProcessGroup | None) -> Backend:
    return (group or distributed_c10d._get_default_group())._get_backend(torch.device("cpu"))


def native_group(group: dist.ProcessGroup | None) -> _C.Group:
    """The group behind a process group. A process that no launcher has started is a group of one."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return _C.Group.alone()
    if not dist.is_initialized() or NAME not in dist.get_backend(group):
        raise _C.InputError(f'first call torch.distributed.init_process_group("{NAME}")')
    return _C.Group.of(_backend_of(group))


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    _admit_to_monitored_barrier()


def shared_zeros(
    size: int | Sequence[int], dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """A zeroed tensor that the group's collectives read and write in place, with no staging copy.

    Every rank of the group calls this, with one size, and gets a tensor of its own.
    """
    sizes = [size] if isinstance(size, int) else size
    return _C.shared_zeros(_backend_of(group), sizes, dtype or torch.get_default_dtype())
