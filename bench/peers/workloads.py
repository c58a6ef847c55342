"""The built-in models of `lockstep train` and their recipes, in plain PyTorch."""

from __future__ import annotations

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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


def read_cifar(root: Path) -> Samples:
    from torchvision.datasets import ImageFolder

    folder = ImageFolder(root / "cifar10" / "train", np.asarray)
    pixels = np.stack([image for image, _ in folder])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(folder.targets)


def random_tokens(_: Path) -> Samples:
    tokens = torch.randint(8192, (20_000, 129))
    return tokens[:, :-1], tokens[:, 1:]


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


def resnet(depth: int, classes: int = 10) -> nn.Module:
    from torchvision.models import get_model

    model: nn.Module = get_model(f"resnet{depth}", num_classes=classes)
    return model


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


class Gpt(nn.Module):
    def __init__(self, vocabulary: int = 8192, width: int = 384, layers: int = 6, heads: int = 6) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(128, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(self.blocks(self.tokens(x) + self.positions)), self.tokens.weight)


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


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
    augment: bool = False


SGD, AdamW = torch.optim.SGD, torch.optim.AdamW
WORKLOADS = {
    "mnist-cnn": Workload(mnist_cnn, read_mnist, 16, SGD, {"lr": 0.01, "momentum": 0.5},
                          mean=(0.1307,), std=(0.3081,)),
    "mnist-bn": Workload(mnist_bn, read_mnist, 512, SGD, {"lr": 1e-4}),
    "mnist-mlp": Workload(mnist_mlp, read_mnist, 64, SGD, {"lr": 1e-3}),
    "toy": Workload(toy, random_regression, 100, SGD, {"lr": 1e-3}, F.mse_loss),
    **{f"resnet{depth}": Workload(partial(resnet, depth), read_cifar, 64, AdamW, {"lr": 1e-3}, augment=True,
                                  mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.243, 0.261))
       for depth in (18, 34, 50)},
    "gpt": Workload(Gpt, random_tokens, 4, AdamW, {"lr": 3e-4}, next_token_loss),
    "gpt-medium": Workload(partial(Gpt, width=1024, layers=24, heads=16), random_tokens, 1, AdamW,
                           {"lr": 3e-4}, next_token_loss),
}  # fmt: skip
