"""Exact metrics, and the journal of a run."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lockstep import _C, _model
from lockstep._backend import AnyGroup, init
from lockstep._loader import Loader
from lockstep._replayer import Replayer


class Metrics(NamedTuple):
    loss: float
    accuracy: float | None
    samples: int


class Meter:
    """Adds up a rank's batches."""

    def __init__(self) -> None:
        self._native = _C.Meter()

    def add(
        self, loss: Tensor, outputs: Any = None, targets: Any = None, *, count: int | None = None
    ) -> None:
        """`loss` is the mean over the targets' rows, or `count` samples. Class numbers give an accuracy."""
        if count is not None:
            targets = torch.empty(count)
        if not isinstance(targets, Tensor):
            raise _C.InputError("pass a tensor of targets, or count")
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        self._native.add(loss, logits if isinstance(logits, Tensor) else loss, targets)

    def total(self, group: AnyGroup = None) -> Metrics:
        """Over the batches of all ranks, and the same on each. Every rank calls this."""
        return Metrics(*self._native.total(init(group)))

    def reset(self) -> None:
        self._native.reset()


@torch.no_grad()
def evaluate(
    model: nn.Module,
    dataset: Any,
    loss_fn: Callable[[Any, Any], Tensor] = F.cross_entropy,
    *,
    batch_size: int = 256,
    replay: bool = False,
    group: AnyGroup = None,
    **loader_options: Any,
) -> Metrics:
    """Scores the model in evaluation mode, with rank 0's buffers and each sample once. Every rank calls this.

    A batch is a pair of inputs and targets, as for a TrainStep, or a dict of the model's arguments. It is
    moved to the device of the model's first parameter.
    """
    meter, device = Meter(), next((parameter.device for parameter in model.parameters()), None)

    def forward(inputs: Any, targets: Any) -> tuple[Tensor, Any]:
        outputs = _model.call(model, inputs)
        return loss_fn(outputs, targets), outputs

    run = Replayer(forward) if replay else forward

    def score(inputs: Any, targets: Any = None) -> None:
        batch = (dict(inputs) if isinstance(inputs, Mapping) else inputs, targets)
        if device is not None:
            inputs, targets = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
        if count := _model.count_samples(
            [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor)]
        ):
            meter.add(*run(inputs, targets), targets, count=None if isinstance(targets, Tensor) else count)

    _C.synchronize(init(group), _model.view(model))
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        for batch in Loader(dataset, batch_size, shuffle=False, group=group, **loader_options):
            _model.in_pass(
                model, functools.partial(score, *([batch] if isinstance(batch, Mapping) else batch))
            )
    finally:
        for module, training in modes.items():
            module.train(training)  # it recurses, and parents come first
    return meter.total(group)


class Journal:
    """Writes what TensorBoard and `lockstep report` show of a run. Every rank makes every call.

    `step` is the number of steps behind a run that resumes. With `trace`, finish() writes a timeline too.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, step: int = 0, trace: bool = False, group: AnyGroup = None
    ) -> None:
        self._native = _C.Journal(init(group), folder, step, trace)

    def step(self, loss: Tensor | float, samples: int) -> None:
        """Counts a step, with this rank's mean loss over its samples."""
        self._native.step(loss.item() if isinstance(loss, Tensor) else loss, samples)

    def add(self, **figures: float) -> None:
        """Records rank 0's figures at the current step."""
        self._native.add(figures)

    def finish(self) -> None:
        self._native.finish()
