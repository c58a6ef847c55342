"""TrainStep."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep import _C, optim
from lockstep._backend import native_group

_PAIR = pytree.tree_structure((0, 0))


class TrainStep:
    """A whole training step: forward, backward, the average over ranks, and the update.

    Making one gives every rank the parameters and buffers of rank 0. Every rank makes every call.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Tensor] = F.cross_entropy,
        *,
        replay: bool = False,
        replay_check_every: int | None = None,
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        broadcast_buffers: bool = True,
        autocast: torch.dtype | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        options = _C.TrainStepOptions()
        options.replay, options.replay_check_every = replay, replay_check_every
        options.accumulate, options.max_grad_norm = accumulate, max_grad_norm
        options.broadcast_buffers, options.autocast = broadcast_buffers, autocast
        self._model, self._optimizer, self._loss_fn = model, optimizer, loss_fn
        self._updater: _C.Optimizer = (
            optimizer._native
            if isinstance(optimizer, optim.Optimizer)
            else _C.ForeignOptimizer(lambda: optimizer.step())  # a scheduler replaces the method
        )
        self._follow_optimizer()
        _C.use_caching_allocator()
        self._native = _C.TrainStep(native_group(group), _C.Model(model), self._updater, options)
        self._batch_spec: pytree.TreeSpec | None = None
        # How to put outputs together again, by their number of tensors, for calls that run no Python.
        self._rebuilders: dict[int, Callable[[list[Tensor]], Any]] = {}
        self._outputs: list[Tensor] = []

    def __call__(self, inputs: Any, targets: Any = None, *, count: int | None = None) -> Tensor:
        """Returns this rank's loss. A tuple or dict of inputs gives the model's arguments.

        The loss is a mean over `count` samples, by default the length of the first input.
        """
        batch, is_whole = self._tensors_of(inputs, targets)
        if count is None:
            if not batch or batch[0].dim() == 0:
                raise _C.InputError("the first input is not a batch of samples: pass count")
            count = batch[0].shape[0]
        self._outputs = []
        self._follow_optimizer()
        loss, *self._outputs = self._native.run(
            count, batch if is_whole else [], lambda: self._forward(inputs, targets)
        )
        return loss

    @property
    def outputs(self) -> Any:
        """The tensors that the model returned at the last call, in their tuples and dicts."""
        return self._rebuilders[len(self._outputs)](self._outputs) if self._outputs else None

    @property
    def grad_norm(self) -> float | None:
        """The last update's gradient norm before clipping. None without max_grad_norm."""
        return self._native.grad_norm()

    @property
    def replay_status(self) -> _C.ReplayStatus:
        return self._native.replay_status()

    def flush(self) -> None:
        """Updates now if any calls have accumulated."""
        self._follow_optimizer()
        self._native.flush()

    def join(self, after_update: Callable[[], object] | None = None) -> None:
        """Takes part in the updates of ranks that have more batches, and returns when all have joined."""

        def follow() -> None:
            if after_update:
                after_update()
            self._follow_optimizer()

        self._follow_optimizer()
        self._native.join(follow)

    def _follow_optimizer(self) -> None:
        self._updater.follow(self._optimizer.param_groups)
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns

    def _tensors_of(self, inputs: Any, targets: Any) -> tuple[list[Tensor], bool]:
        """A batch's tensors, and whether they are all that tells it from the first batch."""
        if self._batch_spec is _PAIR and isinstance(inputs, Tensor) and isinstance(targets, Tensor):
            return [inputs, targets], True
        arguments = dict(inputs) if isinstance(inputs, Mapping) else inputs
        leaves, spec = pytree.tree_flatten((arguments, () if targets is None else targets))
        if self._batch_spec is None:
            self._batch_spec = _PAIR if spec == _PAIR else spec
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return tensors, spec == self._batch_spec and len(tensors) == len(leaves)

    def _forward(self, inputs: Any, targets: Any) -> list[Tensor]:
        if isinstance(inputs, Mapping):
            outputs = self._model(**inputs)
        else:
            outputs = self._model(*inputs) if isinstance(inputs, tuple | list) else self._model(inputs)
        leaves, spec = pytree.tree_flatten(outputs)
        is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]

        def rebuild(tensors: list[Tensor]) -> Any:
            each = iter(tensors)
            return pytree.tree_unflatten([next(each) if kept else None for kept in is_tensor], spec)

        self._rebuilders[sum(is_tensor)] = rebuild
        return [self._loss_fn(outputs, targets), *(leaf for leaf in leaves if isinstance(leaf, Tensor))]
