"""Models that the command does not have, on random data, to time replay on what it was not built around."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import SGD, AdamW, Samples, Workload, next_token_loss

VOCABULARY = 4096


def vision(name: str) -> nn.Module:
    from torchvision.models import get_model

    model: nn.Module = get_model(name)
    return model


def vit() -> nn.Module:
    from torchvision.models import VisionTransformer

    model: nn.Module = VisionTransformer(224, 16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536)
    return model


def two_convolutions(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True),
        nn.Conv2d(after, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True),
    )  # fmt: skip


class UNetLevel(nn.Module):
    def __init__(self, before: int, width: int, levels_below: int) -> None:
        super().__init__()
        self.down = two_convolutions(before, width)
        inner = (
            UNetLevel(width, 2 * width, levels_below - 1)
            if levels_below > 1
            else two_convolutions(width, 2 * width)
        )
        self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))
        self.up = two_convolutions(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        out: Tensor = self.up(torch.cat([x, self.below(x)], 1))
        return out


def unet() -> nn.Module:
    return nn.Sequential(UNetLevel(3, 32, 4), nn.Conv2d(32, 8, 1))


class Recurrent(nn.Module):
    def __init__(self, kind: Callable[..., nn.Module], width: int = 512) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.cells = kind(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.head(self.cells(self.tokens(x))[0])
        return out


def encoder(width: int = 256) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation=F.gelu, batch_first=True)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, width), nn.TransformerEncoder(layer, 4), nn.Linear(width, VOCABULARY)
    )


def photos(_: Path) -> Samples:
    return torch.randint(256, (256, 3, 224, 224), dtype=torch.uint8), torch.randint(1000, (256,))


def masks(_: Path) -> Samples:
    return torch.randint(256, (256, 3, 128, 128), dtype=torch.uint8), torch.randint(8, (256, 128, 128))


def text(_: Path) -> Samples:
    tokens = torch.randint(VOCABULARY, (4096, 65))
    return tokens[:, :-1], tokens[:, 1:]


MOMENTUM, SLOW = {"lr": 0.01, "momentum": 0.9}, {"lr": 1e-4}
OTHER_MODELS = {
    "resnet50-224": Workload(partial(vision, "resnet50"), photos, 8, SGD, MOMENTUM),
    "mobilenet-v2": Workload(partial(vision, "mobilenet_v2"), photos, 16, SGD, MOMENTUM),
    "vit-s": Workload(vit, photos, 4, AdamW, SLOW),
    "unet": Workload(unet, masks, 4, AdamW, SLOW),
    "lstm": Workload(partial(Recurrent, nn.LSTM), text, 16, AdamW, SLOW, next_token_loss),
    "efficientnet-b0": Workload(partial(vision, "efficientnet_b0"), photos, 8, SGD, MOMENTUM),
    "convnext-t": Workload(partial(vision, "convnext_tiny"), photos, 4, AdamW, SLOW),
    "densenet121": Workload(partial(vision, "densenet121"), photos, 4, SGD, MOMENTUM),
    "swin-t": Workload(partial(vision, "swin_t"), photos, 4, AdamW, SLOW),
    "regnet-y": Workload(partial(vision, "regnet_y_400mf"), photos, 16, SGD, MOMENTUM),
    "resnet34": Workload(partial(vision, "resnet34"), photos, 8, SGD, MOMENTUM),
    "mnasnet": Workload(partial(vision, "mnasnet1_0"), photos, 16, SGD, MOMENTUM),
    "maxvit-t": Workload(partial(vision, "maxvit_t"), photos, 2, AdamW, SLOW),
    "efficientnet-v2-s": Workload(partial(vision, "efficientnet_v2_s"), photos, 4, SGD, MOMENTUM),
    "encoder": Workload(encoder, text, 16, AdamW, SLOW, next_token_loss),
    "gru": Workload(partial(Recurrent, nn.GRU), text, 16, AdamW, SLOW, next_token_loss),
}
