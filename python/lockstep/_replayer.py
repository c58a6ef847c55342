"""Replay for code other than a training step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from lockstep import _C, _model

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Replayer(Generic[Arguments, Result]):
    """Calls a model or a function with its operations recorded, and runs those as one compiled program."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        _C.use_caching_allocator()
        self._function, self._native = function, _C.Replayer()

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        results = []
        with _model.uncompiled():
            self._native.run(lambda: results.append(self._function(*args, **kwargs)))
        return results[-1]

    @property
    def status(self) -> _C.ReplayStatus:
        return self._native.status()
