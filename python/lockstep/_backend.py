"""The torch.distributed back end, and the groups that the rest of the package runs on."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _DistributedBackendOptions
from torch.distributed import distributed_c10d

from lockstep import _C

NAME = "lockstep"

Group = _C.Group
AnyGroup: TypeAlias = "Group | dist.ProcessGroup | None"

_beside_other_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()


def _meet(store: dist.Store, rank: int, size: int, timeout: timedelta, ranks: Sequence[int]) -> Group:
    # torchrun keeps its store across restarts, with the keys of the attempt that failed.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return Group(dist.PrefixStore(f"attempt{attempt}", store), rank, size, timeout, ranks)


def _create(options: _DistributedBackendOptions, _: object) -> Backend:
    group = _meet(
        options.store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )
    return _C.create_backend(group, options.timeout)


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


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    _admit_to_monitored_barrier()


@functools.cache
def _of_launcher(process: int) -> Group:
    return Group.of_launcher()


def init(group: AnyGroup = None) -> Group:
    """The ranks of a process group of any back end, by default of the default one.

    Before init_process_group, they are the ranks that a launcher has started, or this process alone. The
    first call for a group is collective.
    """
    if isinstance(group, Group):
        return group
    if not dist.is_initialized():
        return _of_launcher(os.getpid())
    if distributed_c10d._rank_not_in_group(group):
        raise _C.InputError(f"rank {dist.get_rank()} is not in this process group")
    group = group or distributed_c10d._get_default_group()
    if dist.get_backend(group) == NAME:
        return Group.of(_backend_of(group))
    if group not in _beside_other_backends:
        timeout = group._get_backend(group._device_types[0]).options._timeout
        store = dist.PrefixStore(NAME, distributed_c10d._get_process_group_store(group))
        ranks = dist.get_process_group_ranks(group)
        _beside_other_backends[group] = _meet(store, group.rank(), group.size(), timeout, ranks)
    return _beside_other_backends[group]


def check_for_late_group(group: AnyGroup) -> Callable[[], None]:
    """For an object that took this process for the only rank, and would go on alone if others turned up."""
    is_alone_by_default = group is None and not dist.is_initialized() and init().size == 1

    def check() -> None:
        if is_alone_by_default and dist.is_initialized() and dist.get_world_size() > 1:
            raise _C.InputError("this was made for one rank, before init_process_group: make it afterwards")

    return check


def pick_device(choice: str = "auto", group: AnyGroup = None) -> torch.device:
    """This rank's device for "cpu", "cuda", "cuda:N" or "auto", made current. Every rank calls this."""
    return _C.pick_device(init(group), choice)


def shared_zeros(
    size: int | Sequence[int], dtype: torch.dtype | None = None, group: AnyGroup = None
) -> torch.Tensor:
    """A zeroed tensor that the group's collectives read and write in place, with no staging copy.

    Every rank of the group calls this, with one size, and gets a tensor of its own.
    """
    sizes = [size] if isinstance(size, int) else size
    return init(group).shared_zeros(sizes, dtype or torch.get_default_dtype())


class StopSignal:
    """Within `with`, SIGTERM, SIGUSR1 and SIGINT to any rank ask all ranks to stop at one step."""

    def __init__(self, group: AnyGroup = None) -> None:
        self._group = init(group)

    def __enter__(self) -> StopSignal:
        self._native = _C.StopSignal()
        return self

    def __exit__(self, *_: object) -> None:
        del self._native

    def agreed(self) -> int:
        """A signal that some rank has got, or 0. Every rank calls this, and gets the same."""
        return self._native.agreed(self._group)
