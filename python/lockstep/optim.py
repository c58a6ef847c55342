"""SGD, Adam and AdamW whose update a TrainStep fuses with the communication.

They are torch.optim optimizers, with the same options and the same state_dict(). They are always fused, so
`foreach` and `fused` change nothing.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from lockstep import _C, _model


class Optimizer(torch.optim.Optimizer):
    _algorithm: ClassVar[Callable[[], _C.OwnOptimizer]]
    _moments: ClassVar[tuple[str, ...]]

    # Without PyTorch's wrappers, which import torch.compile and so take most of a second.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._native = type(self)._algorithm()
        self._native.follow(self.param_groups)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        self._native.follow(self.param_groups)
        self._native.step()
        return loss

    def gather_state(self) -> None:
        """Gives every rank the whole state, until a TrainStep shards it again. Every rank calls this."""
        self._native.gather_state()

    def state_dict(self) -> dict[str, Any]:
        if any(map(_model.is_piece, self._parameters())):
            _model.refuse_state_dict()
        if self._native.is_sharded():
            raise _C.InputError(
                "a TrainStep has sharded this optimizer's state over the ranks: "
                "first call gather_state() on every rank"
            )
        return self._state_dict()

    def _state_dict(self) -> dict[str, Any]:
        for parameter in self._parameters():
            if (state := self._native.state_of(parameter)).step > 0:
                moments = dict(zip(self._moments, state.moments, strict=False))
                self.state[parameter] = {"step": torch.tensor(float(state.step)), **moments}
        try:
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch's own would round float32 moments to the dtype of their parameter.
        super().load_state_dict({**state_dict, "state": {}})
        self._native.follow(self.param_groups)
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, parameter in zip(keys, self._parameters(), strict=True):
            saved = state_dict["state"].get(key, {})
            moments = [saved[name] for name in self._moments if saved.get(name) is not None]
            self._native.set_state(
                parameter, _C.ParameterState(int(saved.get("step", len(moments))), moments)
            )

    def __getstate__(self) -> dict[str, Any]:
        raise _C.InputError("this optimizer cannot be copied or pickled whole: use its state_dict()")

    def _parameters(self) -> Iterator[torch.Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])


class SGD(Optimizer):
    _algorithm = _C.SGD
    _moments = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov, "maximize": maximize})


class Adam(Optimizer):
    _algorithm: ClassVar[Callable[[], _C.OwnOptimizer]] = _C.Adam
    _moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _weight_decay: ClassVar[float] = 0

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        decay = self._weight_decay if weight_decay is None else weight_decay
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": decay}
        super().__init__(params, {**defaults, "amsgrad": amsgrad, "maximize": maximize})


class AdamW(Adam):
    _algorithm = _C.AdamW
    _weight_decay = 1e-2
