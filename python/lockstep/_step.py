"""TrainStep."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep import _C, _model, optim
from lockstep._backend import AnyGroup, check_for_late_group, init

_PAIR = pytree.tree_structure((0, 0))
# Their update of one element depends on others, which would be on other ranks.
_NEED_WHOLE_PARAMETERS = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)


def _has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def _updater_for(optimizer: torch.optim.Optimizer) -> _C.Optimizer:
    """A fused update never calls step(), so it serves only where nothing has been added to that."""
    if isinstance(optimizer, optim.Optimizer):
        is_plain = inspect.unwrap(type(optimizer).step) is inspect.unwrap(optim.Optimizer.step)
        if is_plain and not _has_hooks(optimizer):
            return optimizer._native
        optimizer.gather_state()
    return _C.ForeignOptimizer(lambda: optimizer.step())  # a scheduler replaces the method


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
        shard: Literal["none", "optimizer", "full"] = "optimizer",
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        broadcast_buffers: bool = True,
        autocast: torch.dtype | None = None,
        group: AnyGroup = None,
    ) -> None:
        if shard not in ("none", "optimizer", "full"):
            raise _C.InputError(f'shard is {shard!r}, but must be "none", "optimizer" or "full"')
        _model.require_unwrapped(model)
        if isinstance(optimizer, _NEED_WHOLE_PARAMETERS) and (shard == "full" or _model.is_sharded(model)):
            raise _C.InputError(f"{type(optimizer).__name__} needs whole parameters: do not shard the model")
        options = _C.TrainStepOptions()
        options.shard_optimizer = shard != "none"
        options.replay, options.replay_check_every = replay, replay_check_every
        options.accumulate, options.max_grad_norm = accumulate, max_grad_norm
        options.broadcast_buffers, options.autocast = broadcast_buffers, autocast
        self._model, self._optimizer, self._loss_fn = model, optimizer, loss_fn
        self._updater = _updater_for(optimizer)
        self._follow_optimizer()
        _C.use_caching_allocator()
        if shard == "full" and not _model.is_sharded(model):
            _model.shard(model, group=group)
        if _model.is_sharded(model):
            _model.follow_pieces(optimizer)
        # Replay runs the model's code whenever an attribute of one of these modules has a new value.
        self._clock = nn.Module()
        watched = [self._clock, loss_fn] if isinstance(loss_fn, nn.Module) else [self._clock]
        self._view = _model.view(model, also_watched=watched)
        self._own: _C.TrainStep | None = None
        _model.take_over(model, self)
        self._own = _C.TrainStep(init(group), self._view, self._updater, options)
        self._replay, self._check_group = replay, check_for_late_group(group)
        self._batch_spec: pytree.TreeSpec | None = None
        # How to put outputs together again, by their number of tensors, for calls that run no Python.
        self._rebuilders: dict[int, Callable[[list[Tensor]], Any]] = {}
        self._outputs: list[Tensor] = []
        self._until_the_end = contextlib.ExitStack()  # of a call, whose backward pass may run the model too

    def __call__(self, inputs: Any, targets: Any = None, *, count: int | None = None) -> Tensor:
        """Returns this rank's loss. A tuple or dict of inputs gives the model's arguments.

        The loss is a mean over `count` samples, by default the length of the first input.
        """
        self._check_group()
        batch, is_whole = self._tensors_of(inputs, targets)
        if count is None:
            count = _model.count_samples(batch)
        self._outputs = []
        self._follow_optimizer()
        with self._until_the_end:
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
    def accumulating(self) -> bool:
        """Whether calls have accumulated since the last update."""
        return self._native.accumulating()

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

    @property
    def _native(self) -> _C.TrainStep:
        if self._own is None:
            raise _C.InputError("a later TrainStep has taken this one's model: use one of them at a time")
        return self._own

    def _let_go(self) -> None:
        if self._own is not None and self._own.accumulating():
            raise _C.InputError("the model's earlier TrainStep has accumulated calls: flush() it first")
        self._own = None

    def _follow_optimizer(self) -> None:
        if isinstance(self._updater, _C.OwnOptimizer) and _has_hooks(self._optimizer):
            raise _C.InputError("a fused update runs no hooks: register them before making the TrainStep")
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
        if self._replay:
            self._until_the_end.enter_context(_model.uncompiled())
        before = self._view.settings() if self._replay else None
        outputs = _model.call(self._model, inputs)
        loss = self._loss_fn(outputs, targets)
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss_fn must return a tensor, not {type(loss).__name__}")
        if self._replay and self._view.settings() != before:
            # Code that changes an attribute must run again, even when that has a value that it had before.
            self._clock.__dict__["changes"] = self._clock.__dict__.get("changes", 0) + 1
        leaves, spec = pytree.tree_flatten(outputs)
        is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]

        def rebuild(tensors: list[Tensor]) -> Any:
            each = iter(tensors)
            return pytree.tree_unflatten([next(each) if kept else None for kept in is_tensor], spec)

        self._rebuilders[sum(is_tensor)] = rebuild
        return [loss, *(leaf for leaf in leaves if isinstance(leaf, Tensor))]
