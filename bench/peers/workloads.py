"""The built-in models of `lockstep train` and their recipes, in plain PyTorch."""

from __future__ import annotations

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Samples = tuple[Tensor, Tensor]


def read_mnist(root: Path) -> Samples:
    def idx(name: str, header: int) -> Tensor:
        raw = gzip.decompress((root / "mnist" / name).read_bytes())
        return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())

    images = idx("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return images, idx("train-labels-idx1-ubyte.gz", 8).long()


def random_regression(_: Path) -> Samples:
    return torch.randn(10_000, 1000, 10), torch.randn(10_000, 1000, 5)


def mnist_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Dropout(0.25), nn.Flatten(), nn.Linear(4608, 128), nn.ReLU(), nn.Dropout(0.5),
        nn.Linear(128, 10),
    )  # fmt: skip


def mnist_bn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(18432, 10),
    )  # fmt: skip


def mnist_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def toy() -> nn.Module:
    return nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5))


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    data: Callable[[Path], Samples]
    batch: int
    optimizer: Callable[..., torch.optim.Optimizer]
    options: dict[str, float]
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


SGD = torch.optim.SGD
WORKLOADS = {
    "mnist-cnn": Workload(mnist_cnn, read_mnist, 16, SGD, {"lr": 0.01, "momentum": 0.5},
                          mean=(0.1307,), std=(0.3081,)),
    "mnist-bn": Workload(mnist_bn, read_mnist, 512, SGD, {"lr": 1e-4}),
    "mnist-mlp": Workload(mnist_mlp, read_mnist, 64, SGD, {"lr": 1e-3}),
    "toy": Workload(toy, random_regression, 100, SGD, {"lr": 1e-3}, F.mse_loss),
}  # fmt: skip
