"""DistributedDataParallel."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lockstep import _C, _model
from lockstep._backend import AnyGroup, check_for_late_group, init


def has_loss_scaler() -> bool:
    """Asked only when a gradient has overflowed, so a search of all objects is cheap enough."""
    return any(
        issubclass(type(each), torch.amp.GradScaler) and each.is_enabled() for each in gc.get_objects()
    )


class DistributedDataParallel(nn.Module):
    """While this lives, every backward pass through the module leaves the ranks' average in each grad.

    Making one gives every rank the parameters and buffers of rank 0. Call this or the module itself.
    PyTorch's arguments for devices, unused parameters, bucket views and static graphs are taken, and ignored.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: object = None,
        output_device: object = None,
        *,
        broadcast_buffers: bool = True,
        process_group: AnyGroup = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
        check_finite: bool = True,
        check_skipped_backward: bool = True,
    ) -> None:
        super().__init__()
        _model.require_unwrapped(module)
        self.module = module
        self._check = check_for_late_group(process_group)
        self._native: _C.DistributedDataParallel | None = None
        self._unsynced: object = None
        _C.use_caching_allocator()
        view = _model.view(module)
        _model.take_over(module, self)
        self._native = _C.DistributedDataParallel(
            init(process_group),
            view,
            int((bucket_cap_mb or 25) * 2**20),
            broadcast_buffers,
            check_finite,
            check_skipped_backward,
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training and torch.is_grad_enabled():
            self._reducer()
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this, gradients only accumulate. The next backward pass averages their sums."""
        token = self._reducer().no_sync()
        try:
            yield
        finally:
            del token

    @property
    def require_backward_grad_sync(self) -> bool:
        """While this is set to False, gradients only accumulate, as within no_sync()."""
        return self._unsynced is None

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._unsynced = None if value else self._reducer().no_sync()

    def join(self, update: Callable[[], object]) -> None:
        """Stands in for this rank until the others have run out of batches too. Every rank calls this.

        After each of their backward passes it calls `update`, which must do what they do with the gradients.
        """
        self._reducer().join(update)

    def refresh(self) -> None:
        """Takes in parameters that were added or replaced, with rank 0's values. Every rank calls this."""
        self._reducer().refresh()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_native": None, "_unsynced": None, "_check": None}

    def _let_go(self) -> None:
        self._native = self._unsynced = None

    def _reducer(self) -> _C.DistributedDataParallel:
        if self._native is None:
            raise _C.InputError(
                "this DistributedDataParallel does not average, as it is a copy or a later one has taken its "
                "module: wrap the module again"
            )
        self._check()
        return self._native
