"""Data sets that the library reads, transforms and batches without Python."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lockstep import _C
from lockstep._backend import AnyGroup, init

_CROPS = ("center", "random", "random_resized")


@dataclass(frozen=True)
class Transform:
    """What is done to an image before it is normalised, in this order. A 0 leaves a step out."""

    resize: int = 0
    crop: Literal["center", "random", "random_resized"] = "center"
    size: int = 0
    padding: int = 0
    least_area: float = 0.08
    flip: bool = False
    channels: int = 0

    def _native(self) -> _C.Transform:
        if self.crop not in _CROPS:
            raise _C.InputError(f"crop is {self.crop!r}, but must be one of {', '.join(_CROPS)}")
        crop = _CROPS.index(self.crop)
        return _C.Transform(
            self.resize, crop, self.size, self.padding, self.least_area, self.flip, self.channels
        )


_AS_IT_IS = Transform()


class Dataset(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Pairs of an input and a target. A Loader takes whole batches of them at once."""

    def __init__(self, native: _C.Dataset) -> None:
        self._native = native

    def __len__(self) -> int:
        return len(self._native)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self._native.batch([range(len(self))[index]], int(torch.randint(2**62, ())))
        return inputs[0], targets[0]

    def to(self, device: torch.device | str) -> Dataset:
        """The same samples, with batches on `device`. A set that fits a GPU is moved there whole."""
        return Dataset(self._native.to(torch.device(device)))


@dataclass(frozen=True)
class Splits:
    train: Dataset
    valid: Dataset
    classes: int
    shape: list[int]
    class_names: list[str]
    fingerprint: str
    notes: list[str]


def _splits(of: _C.Splits) -> Splits:
    train, valid = Dataset(of.train), Dataset(of.valid)
    return Splits(train, valid, of.classes, of.shape, of.class_names, of.fingerprint, of.notes)


def open(
    folder: str | os.PathLike[str],
    *,
    mean: Sequence[float] = (0,),
    std: Sequence[float] = (1,),
    train: Transform = _AS_IT_IS,
    valid: Transform = _AS_IT_IS,
    group: AnyGroup = None,
) -> Splits:
    """Reads MNIST's format, CIFAR's binary one, or a folder of images for each class.

    "mnist", "fashion-mnist" and "cifar10" are downloaded. Given a `group`, every rank of it calls this, and
    the ranks of a host share one copy.
    """
    sharing = _C.Group.alone() if group is None else init(group)
    return _splits(_C.open_data(folder, mean, std, train._native(), valid._native(), sharing))


def open_text(file: str | os.PathLike[str], context: int) -> Splits:
    """Runs of `context` bytes, whose targets are the bytes that follow each."""
    return _splits(_C.open_text(file, context))


def images(
    pixels: Tensor,
    targets: Tensor,
    *,
    mean: Sequence[float] = (0,),
    std: Sequence[float] = (1,),
    transform: Transform = _AS_IT_IS,
) -> Dataset:
    """Bytes shaped [samples, channels, height, width]. Batches are normalised float32, channels-last."""
    return Dataset(_C.Dataset.images(pixels, targets, mean, std, transform._native()))
