"""Replay against PyTorch on models that a seed puts together."""

import copy
import random

import lockstep
import pytest
import torch
import torch.nn.functional as F
from support.replayed import Function, assert_near, assert_replays_as_pytorch
from torch import nn


class Residual(nn.Module):
    def __init__(self, path, join):
        super().__init__()
        self.path, self.join = path, join

    def forward(self, x):
        return self.join(self.path(x), x)


def overwrite_a_part(y, x):
    y = y * 2
    y[:, :1] = x[:, -1:]
    y[1:].mul_(0.5)
    return y


def smooth(rng):
    """A kink, as in ReLU, would let one rounding change a whole gradient of a large model."""
    return rng.choice([nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softplus])()


def image_layer(rng, channels, depth=0):
    """Keeps the shape."""
    kind = rng.randrange(9 if depth < 2 else 7)
    taps = rng.choice([1, 3, 3, 5])
    if kind < 2:
        groups = rng.choice([1, 1, 2, channels])
        return nn.Conv2d(channels, channels, taps, padding=taps // 2, groups=groups, bias=rng.random() < 0.5)
    if kind == 2:
        return rng.choice(
            [nn.BatchNorm2d(channels), nn.GroupNorm(2, channels), nn.InstanceNorm2d(channels, affine=True)]
        )
    if kind == 3:
        return smooth(rng)
    if kind == 4:
        return rng.choice([nn.Dropout(0.2), nn.Dropout2d(0.2), nn.AvgPool2d(3, 1, 1), nn.ChannelShuffle(2)])
    if kind == 5:
        to_rows, back = Function(lambda x: x.permute(0, 2, 3, 1)), Function(lambda x: x.permute(0, 3, 1, 2))
        return nn.Sequential(to_rows, nn.LayerNorm(channels), nn.Linear(channels, channels), back)
    if kind == 6:
        return Residual(
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, channels, 1), nn.Sigmoid()), torch.mul
        )
    path = nn.Sequential(*(image_layer(rng, channels, depth + 1) for _ in range(rng.randint(1, 3))))
    halves = lambda y, x: torch.cat([y[:, : channels // 2], x[:, channels // 2 :]], 1)  # noqa: E731
    return Residual(path, rng.choice([torch.add, torch.add, halves, overwrite_a_part]))


def image_model(rng, batch, side):
    channels = rng.choice([2, 6, 16, 24])
    layers = [
        nn.Conv2d(3, channels, 3, padding=1),
        *(image_layer(rng, channels) for _ in range(rng.randint(2, 7))),
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * side * side, rng.choice([3, 40])))
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    return model.to(memory_format=layout), lambda: torch.randn(batch, 3, side, side).to(memory_format=layout)


def sequence_model(rng, batch, length):
    width = rng.choice([8, 20, 64])

    def layer():
        encoder = nn.TransformerEncoderLayer(
            width, 2, 2 * width, rng.choice([0, 0.1]), F.gelu, batch_first=True, norm_first=rng.random() < 0.5
        )
        gate = nn.Sequential(
            nn.Linear(width, 2 * width), Function(lambda x: F.silu(x[..., :width]) * x[..., width:])
        )
        return rng.choice([encoder, encoder, Residual(gate, torch.add), nn.RMSNorm(width, 1e-5), smooth(rng)])

    model = nn.Sequential(
        nn.Embedding(50, width), *(layer() for _ in range(rng.randint(1, 3))), nn.Linear(width, 50)
    )
    model[-1].weight = model[0].weight if rng.random() < 0.5 else model[-1].weight
    return model, lambda: torch.randint(50, (batch, length))


def check(family, seed, sizes, threads=1, **options):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    model, make_inputs = family(rng, *(rng.choice(choices) for choices in sizes))
    if rng.random() < 0.3:
        rng.choice(list(model.parameters())[1:]).requires_grad_(False)
    return assert_replays_as_pytorch(model, make_inputs, **{"tolerance": 1e-4, **options})


@pytest.mark.parametrize("family", [image_model, sequence_model])
@pytest.mark.parametrize("seed", range(25))
def test_small_models_also_when_their_code_no_longer_runs(family, seed):
    step = check(family, seed, [(2, 5), (4, 7)], steps=10, replay_check_every=4)
    assert step.replay_status.repeated > 0


@pytest.mark.parametrize(
    ("family", "sizes"), [(image_model, [(21, 40), (24, 31)]), (sequence_model, [(37, 64), (50, 64)])]
)
@pytest.mark.parametrize("seed", range(100, 108))
def test_models_large_enough_for_slices_and_threads(family, sizes, seed):
    check(family, seed, sizes, threads=1 + seed % 3)


@pytest.mark.parametrize("family", [image_model, sequence_model])
@pytest.mark.parametrize("seed", range(300, 310))
@torch.no_grad()
def test_inference(family, seed):
    torch.manual_seed(seed)
    model, make_inputs = family(random.Random(seed), 6, 12)
    model(make_inputs())  # for batch norm's statistics
    exact, replayed = copy.deepcopy(model.eval()).double(), lockstep.Replayer(model)
    for _ in range(2):
        x = make_inputs()
        expected = exact(x.double() if x.is_floating_point() else x)
        assert_near(replayed(x), expected, model(x), 1e-4, "outputs")
    assert (replayed.status.recorded, replayed.status.programs_compiled) == (2, 1)


@pytest.mark.parametrize("family", [image_model, sequence_model])
@pytest.mark.parametrize("seed", range(200, 206))
def test_bfloat16(family, seed):
    check(family, seed, [(9,), (8,)], autocast=torch.bfloat16, tolerance=0.02)
