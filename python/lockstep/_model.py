"""How the library sees, calls and shards a torch.nn.Module."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn

from lockstep import _C
from lockstep._backend import AnyGroup, init

M = TypeVar("M", bound=nn.Module)

# The attribute that marks a sharded model and its parameters.
_SHARDED = "_lockstep_sharded"


class Wrapper(Protocol):
    def _let_go(self) -> None: ...


_wrappers: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Wrapper]] = weakref.WeakKeyDictionary()


def take_over(model: nn.Module, wrapper: Wrapper) -> None:
    """In `step = TrainStep(model, ...)`, the step before lives until the new one has been made."""
    if (known := _wrappers.get(model)) and type(earlier := known()) is type(wrapper):
        assert earlier is not None
        earlier._let_go()
    _wrappers[model] = weakref.ref(wrapper)


def view(model: nn.Module, persistent_only: bool = False, also_watched: Sequence[nn.Module] = ()) -> _C.Model:
    """The caller keeps the model alive."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    # This also meets a module that contains itself, as a RecursionError.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter):
            raise _C.InputError(f"parameter {name} has no shape yet: first run one batch through the model")
    return _C.Model(model, vars(model).get(_SHARDED), persistent_only, list(also_watched))


def call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def uncompiled() -> Any:
    """A context for replay, which takes the place of torch.compile: it cannot record those kernels."""
    if "torch._dynamo" not in sys.modules:  # importing it takes most of a second
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def communicates(model: nn.Module) -> bool:
    """Whether every rank must run the forward pass, even one with no samples."""
    is_synced = any(isinstance(each, nn.SyncBatchNorm) and each.training for each in model.modules())
    return is_synced and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


def count_samples(batch: Sequence[Tensor]) -> int:
    if not batch or batch[0].dim() == 0:
        raise _C.InputError("the first input is not a batch of samples: pass count")
    return batch[0].shape[0]


def require_unwrapped(model: nn.Module) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise _C.InputError(
            "Lockstep averages the gradients itself: pass the model without PyTorch's wrapper"
        )


def is_sharded(model: nn.Module) -> bool:
    return _SHARDED in vars(model)


def is_piece(parameter: Tensor) -> bool:
    return hasattr(parameter, _SHARDED)


def follow_pieces(optimizer: torch.optim.Optimizer) -> None:
    """Cuts down the state that one of PyTorch's optimizers has from before its model was sharded."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if (
                name != "step"
                and isinstance(value, Tensor)
                and list(value.shape) == _C.whole_shape(parameter)
            ):
                state[name] = _C.share_of(value, parameter).clone()


def refuse_state_dict(*_: object) -> NoReturn:
    raise _C.InputError(
        "the model is sharded, so a state_dict() would hold one rank's pieces: "
        "use lockstep.save and lockstep.load, or a Checkpointer"
    )


def in_pass(model: nn.Module, body: Callable[[], Any]) -> Any:
    """Runs code that may call the model. If that is sharded, every rank must."""
    if not is_sharded(model) or vars(model)[_SHARDED].in_pass():
        return body()
    results = []
    vars(model)[_SHARDED].run(lambda: results.append(body()))
    return results[0]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists and sequences."""
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)


def shard(
    model: M, units: Iterable[nn.Module] | None = None, *, shards: int | None = None, group: AnyGroup = None
) -> M:
    """Divides the model's weights among ranks, in place, for a TrainStep. Every rank calls this.

    A unit has its whole weights only during its own forward and backward passes. By default the units are the
    members of the outermost ModuleLists and Sequentials. With fewer `shards` than ranks there are replicas.
    """
    require_unwrapped(model)
    world = init(group)
    chosen = dict.fromkeys(_blocks(model) if units is None else units)
    if not set(chosen) <= set(model.modules()) - {model}:
        raise _C.InputError("each unit must be a module within the model")

    def parameters_of(module: nn.Module) -> Iterator[Tensor]:
        yield from (parameter for parameter in module._parameters.values() if parameter is not None)
        for child in module._modules.values():
            if child is not None and child not in chosen:
                yield from parameters_of(child)

    owned = {unit: parameters for unit in chosen if (parameters := list(parameters_of(unit)))}
    native = _C.Sharded(world, view(model), list(owned.values()), world.size if shards is None else shards)
    vars(model)[_SHARDED] = native
    for index, unit in enumerate(owned):
        unit.register_forward_pre_hook(lambda *_, at=index: native.enter(at), prepend=True)
        unit.register_forward_hook(lambda *_, at=index: native.leave(at))
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            setattr(parameter, _SHARDED, True)
        module.register_state_dict_pre_hook(refuse_state_dict)
    forward = model.forward

    @functools.wraps(forward)
    def collective_forward(*args: Any, **kwargs: Any) -> Any:
        return in_pass(model, lambda: forward(*args, **kwargs))

    model.forward = collective_forward
    return model
