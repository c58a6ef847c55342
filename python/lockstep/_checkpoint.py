"""Weights and checkpoints, in the files that the C++ library and the command use."""

from __future__ import annotations

import io
import multiprocessing.util
import os
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import _C, _model, optim
from lockstep._backend import AnyGroup, init
from lockstep._ddp import DistributedDataParallel
from lockstep._loader import Loader
from lockstep._metrics import Meter

T = TypeVar("T")
Path = str | os.PathLike[str]

# The value that holds all that only Python can restore.
_OBJECTS = "python"
_TWINS: dict[type, type[optim.SGD | optim.Adam]] = {
    torch.optim.SGD: optim.SGD,
    torch.optim.Adam: optim.Adam,
    torch.optim.AdamW: optim.AdamW,
}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _saved_view(model: nn.Module) -> _C.Model:
    if isinstance(model, DistributedDataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    view = _model.view(model, persistent_only=True)
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise _C.InputError(f"the module {name!r} has extra state, and these files hold only tensors")
    return view


def save(
    model: nn.Module, path: Path, metadata: Mapping[str, str] | None = None, *, group: AnyGroup = None
) -> None:
    """Rank 0 writes the state_dict() as safetensors, whole or not at all. Every rank calls this."""
    _C.save(init(group), _saved_view(model), path, dict(metadata or {}))


def load(model: nn.Module, path: Path, *, skip: Callable[[str], bool] | None = None) -> None:
    """Loads every tensor but those to `skip`, or none, from a file, a run's folder or a name on the Hub."""
    _C.load(_saved_view(model), path, skip)


def _listed(items: T | Iterable[T]) -> list[T]:
    return list(items) if isinstance(items, Iterable) else [items]


def _storable(name: str, value: object) -> Tensor | bytes | int | float:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, bytes | int | float):
        raise _C.InputError(
            f"the value {name!r} must be a number, string or tensor, not {type(value).__name__}"
        )
    return value


def _plain(state: Any) -> Any:
    """Without NumPy's numbers, which a schedule may have made of a learning rate."""
    if type(state) is dict:
        return {key: _plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_plain, state))
    return state.item() if isinstance(state, np.generic) else state


class _Optimizer:
    """An optimizer in the library's form. PyTorch's lend their state to a twin while it is saved or read."""

    def __init__(self, original: torch.optim.Optimizer) -> None:
        self.original = original
        self.twin = (
            original
            if isinstance(original, optim.Optimizer)
            else _TWINS[type(original)]([dict(group) for group in original.param_groups])
        )

    def lend(self) -> None:
        if self.twin is not self.original:
            self.twin.param_groups = [dict(group) for group in self.original.param_groups]
            self.twin.load_state_dict(self.original.state_dict())
        self.twin._native.follow(self.twin.param_groups)

    def take_back(self) -> None:
        for index, group in enumerate(self.original.param_groups):
            group["lr"] = self.twin._native.lr(index)
        if self.twin is not self.original:
            self.original.load_state_dict(
                {**self.original.state_dict(), "state": self.twin._state_dict()["state"]}
            )

    def release(self) -> None:
        if self.twin is not self.original:
            self.twin._native.clear_state()

    def state_dict(self) -> list[dict[str, Any]]:
        """The options, which schedulers may change."""
        return [{k: v for k, v in group.items() if k != "params"} for group in self.original.param_groups]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, options in zip(self.original.param_groups, state, strict=True):
            group.update(options)


def _finish_writing(reference: weakref.ref[Checkpointer]) -> None:
    if (checkpointer := reference()) is not None and multiprocessing.parent_process() is not None:
        del checkpointer._native


class Checkpointer:
    """The checkpoints of one run, which any number of ranks can resume. Every rank makes every call.

    `objects` are schedulers, or anything else with a state_dict() that is the same on all ranks. `values`
    is a dict of numbers, strings and tensors, which save() reads and resume() updates. `identity` is what
    must not change when the run resumes.
    """

    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        optimizers: torch.optim.Optimizer | Iterable[torch.optim.Optimizer] = (),
        *,
        loader: Loader | None = None,
        objects: Stateful | Iterable[Stateful] = (),
        meters: Meter | Iterable[Meter] = (),
        values: dict[str, Any] | None = None,
        identity: Mapping[str, str] | None = None,
        keep: int = 3,
        background: bool | None = None,
        group: AnyGroup = None,
    ) -> None:
        self._model, self._meters, self._objects = model, _listed(meters), _listed(objects)
        self._optimizers: list[_Optimizer] = []
        for optimizer in _listed(optimizers):
            if isinstance(optimizer, optim.Optimizer) or type(optimizer) in _TWINS:
                self._optimizers.append(_Optimizer(optimizer))
            elif _model.is_sharded(model):
                raise _C.InputError("a checkpoint of a sharded model holds only SGD, Adam or AdamW")
            else:
                self._objects.append(optimizer)
        if self._objects:
            self._objects += self._optimizers
        self.values = {} if values is None else values
        if _OBJECTS in self.values:
            raise _C.InputError(f"the name {_OBJECTS!r} is taken: give that value another")
        self._variables = _C.Values(self._current_values())
        self._native = _C.Checkpointer(
            init(group),
            folder,
            _saved_view(model),
            [each.twin._native for each in self._optimizers],
            None if loader is None else loader._native,
            [meter._native for meter in self._meters],
            self._variables,
            dict(identity or {}),
            keep,
            background,
        )
        # A process that multiprocessing has forked exits without destroying anything, but runs these.
        multiprocessing.util.Finalize(self, _finish_writing, (weakref.ref(self),), exitpriority=0)

    def resume(self) -> int:
        """Restores the latest sound checkpoint and returns its step, or 0 if there is none."""
        self._lend()
        try:
            if (step := self._native.resume()) is None:
                return 0
            for optimizer in self._optimizers:
                optimizer.take_back()
        finally:
            self._release()
        for name, old in self.values.items():
            new = self._variables.get(name)
            if not isinstance(old, Tensor):  # those were written in place
                self.values[name] = new.decode() if isinstance(old, str) else type(old)(new)
        if self._objects:
            states = torch.load(io.BytesIO(self._variables.get(_OBJECTS)), "cpu", weights_only=True)
            for target, state in zip(self._objects, states, strict=True):
                target.load_state_dict(state)
        return step

    def save(self, step: int) -> None:
        """Copies the state, and writes it in the background. First waits for the save before."""
        self._lend()
        try:
            self._native.save(step)
        finally:
            self._release()

    def wait(self) -> None:
        """Returns once the last save is on disk, or raises its error."""
        self._native.wait()

    def _current_values(self) -> dict[str, Tensor | bytes | int | float]:
        values = {name: _storable(name, value) for name, value in self.values.items()}
        if self._objects:
            torch.save([_plain(each.state_dict()) for each in self._objects], packed := io.BytesIO())
            values[_OBJECTS] = packed.getvalue()
            # Loading runs no code, so find out now what it would refuse.
            try:
                torch.load(io.BytesIO(packed.getvalue()), "cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                raise _C.InputError(
                    "an object's state_dict() holds more than tensors and plain values"
                ) from error
        return values

    def _lend(self) -> None:
        for name, value in self._current_values().items():
            self._variables.set(name, value)
        for optimizer in self._optimizers:
            optimizer.lend()

    def _release(self) -> None:
        for optimizer in self._optimizers:
            optimizer.release()
