"""Each rule of the compiler, against PyTorch in float64."""

import math
import re

import lockstep
import pytest
import torch
import torch.nn.functional as F
from support.replayed import Function, Spy, assert_replays_as_pytorch
from torch import nn

UNARY = {
    "relu": F.relu,
    "relu6 in place": lambda x: F.relu6(x * 4, inplace=True),
    "leaky_relu": F.leaky_relu,
    "elu": lambda x: F.selu(x) + F.elu(x * 2, 0.5, inplace=True),
    "gelu": F.gelu,
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "softplus": lambda x: F.softplus(x * 9) + F.softplus(x, 2, 3),
    "mish": lambda x: F.mish(x * 9),
    "hardswish": lambda x: F.hardswish(x * 3),
    "hardsigmoid": lambda x: F.hardsigmoid(x * 3),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "exp": torch.exp,
    "log": lambda x: (x.abs() + 0.1).log(),
    "roots": lambda x: (x * x + 1).sqrt() + (x**2 + 2).rsqrt() + (x.abs() + 1).reciprocal(),
    "cube": lambda x: -(x**3),
    "scalars": lambda x: (2 - x).add(x, alpha=3).sub(0.5).div(3),
    "quotient": lambda x: torch.addcmul(x, x, x, value=2) / (x * x + 1),
    "where": lambda x: torch.where(x > 0.5, x, 2 * x).masked_fill(x <= -1, 3),
    "dropout": lambda x: F.dropout(x, 0.3),
    "sum": lambda x: x.sum((0, 2)),
    "mean": lambda x: x - x.mean((1, -1), keepdim=True) + x.mean(),
    "variance": lambda x: x / x.std((1, 3), keepdim=True) + x.var(0, correction=0) + x.var(),
    "softmax": lambda x: x.softmax(1) + x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(1) + x.log_softmax(0),
    "cat": lambda x: torch.cat([x, x[:, 1:3] * 2, x], 1),
    "stack": lambda x: torch.stack(x.unbind(1), -1),
    "slices": lambda x: x[1:, ::2, -3:] * x[0, 0, 0, 0] + x[-1, -1, -1],
    "overlapping slices": lambda x: sum(x[:, i].tanh() * x[:, i:, :, ::2].mean() for i in range(4)),
    "pad": lambda x: F.pad(x, (1, 2, -1, 3), value=0.5),
    "flatten": lambda x: x.flatten(1) * x.transpose(1, 3).reshape(len(x), -1),
    "odd view": lambda x: x.flatten()[7:-5].tanh(),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1) + F.max_pool2d(x, 2, ceil_mode=True),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "upsample": lambda x: F.interpolate(x, scale_factor=(2, 3)),
    "matmul": lambda x: x @ x.transpose(2, 3) / 4,
    "baddbmm": lambda x: torch.baddbmm(x[0, :, :, :6], x[1], x[2].mT, beta=0.5, alpha=0.25),
    "attention": lambda x: F.scaled_dot_product_attention(*(x * k for k in (1, 0.5, 2)), is_causal=True),
    "shared keys": lambda x: F.scaled_dot_product_attention(
        x.contiguous(), *(x * 2).contiguous().chunk(2, 1), enable_gqa=True
    ),
    "masked attention": lambda x: F.scaled_dot_product_attention(
        *[x.contiguous()] * 3, x.detach()[0, 0, :, :6].contiguous()
    ),
}

LAYERS = {
    "conv": lambda: nn.Conv2d(4, 6, 3, 2, 1),
    "grouped conv": lambda: nn.Conv2d(4, 8, (2, 3), dilation=2, groups=2, bias=False),
    "transposed conv": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 5, 5, 2, 2), nn.BatchNorm1d(5)),
    "batch norm": lambda: nn.BatchNorm2d(4, momentum=0.3),
    "frozen batch norm": lambda: nn.BatchNorm2d(4).eval(),
    "bare batch norm": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "layer norm": lambda: nn.LayerNorm([6, 8]),
    "bare layer norm": lambda: nn.LayerNorm(8, elementwise_affine=False),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "rms norm": lambda: nn.RMSNorm(8, 1e-5),
    "prelu": lambda: nn.Sequential(nn.PReLU(4), nn.PReLU()),
    "channel dropout": lambda: nn.Dropout2d(0.4),
    "linear": lambda: nn.Linear(8, 3),
    "narrow head": lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 2)),
    "wide head": lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 30)),
}


@pytest.fixture
def left_to_aten(monkeypatch, capfd):
    """Gives the operations that ATen ran for the steps that have been destroyed."""
    monkeypatch.setenv("LOCKSTEP_REPLAY_PROFILE", "1")

    def operations():
        report = capfd.readouterr().err
        assert "A program of" in report
        return set(re.findall(r"aten::(\w+)", report)) - {
            "_to_copy",
            "add_",
        }  # of the counts of samples and batches

    return operations


def first_layer(after_convolution):
    """What a convolution gives is channels-last under replay, although it was recorded as contiguous."""
    torch.manual_seed(0)
    return (
        nn.Conv2d(4, 4, 3, padding=1) if after_convolution else Function(torch.add, torch.randn(5, 4, 6, 8))
    )


def images():
    return torch.randn(5, 4, 6, 8)


@pytest.mark.parametrize("after_convolution", [False, True])
@pytest.mark.parametrize("name", UNARY)
def test_a_function_needs_no_aten(name, after_convolution, left_to_aten):
    assert_replays_as_pytorch(nn.Sequential(first_layer(after_convolution), Function(UNARY[name])), images)
    assert left_to_aten() == set()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("after_convolution", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_needs_no_aten(name, after_convolution, layout, left_to_aten):
    model = nn.Sequential(first_layer(after_convolution), LAYERS[name]()).to(memory_format=layout)
    for parameter in model[1].parameters():
        parameter.detach().add_(torch.randn_like(parameter) / 4)
    assert_replays_as_pytorch(model, lambda: images().to(memory_format=layout))
    assert left_to_aten() == set()


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.cells = kind(6, 20, **options)

    def forward(self, x):
        outputs, last = self.cells(x)
        return outputs + sum(state.mean() for state in last)


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("length", [1, 5])
def test_a_recurrent_layer_needs_no_aten(kind, options, length, left_to_aten):
    assert_replays_as_pytorch(Recurrent(kind, **options), lambda: torch.randn(length, 3, 6))
    assert left_to_aten() == set()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("strided", [False, True])
def test_an_embedding_goes_backward_without_aten(tied, padding, strided, left_to_aten):
    def look_up(tokens, table, head):
        rows = F.embedding(tokens[:, 1:] if strided else tokens, table, padding)
        return F.linear(rows.tanh() + F.embedding(tokens[:, :1], table), table if tied else head)

    model = Function(look_up, torch.randn(11, 20), torch.randn(11, 20))
    assert_replays_as_pytorch(model, lambda: torch.randint(11, (5, 9)))
    assert left_to_aten() == {"embedding"}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(9, 700), (4, 5, 6, 7)])
def test_cross_entropy_with_ignored_targets(shape, reduction):
    def loss_fn(outputs, targets):
        return F.cross_entropy(outputs, targets, ignore_index=2, reduction=reduction).mean()

    def targets(outputs):
        return torch.randint(5, outputs[:, 0].shape)

    model = Function(torch.add, torch.randn(shape))
    assert_replays_as_pytorch(model, lambda: torch.randn(shape), loss_fn=loss_fn, targets=targets)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mean_squared_error(reduction):
    def loss_fn(outputs, targets):
        return F.mse_loss(outputs, targets, reduction=reduction).mean()

    assert_replays_as_pytorch(nn.Linear(7, 5), lambda: torch.randn(30, 11, 7), loss_fn=loss_fn)


def test_batch_norm_keeps_a_small_variance_beside_a_large_mean():
    assert_replays_as_pytorch(nn.BatchNorm1d(3), lambda: torch.randn(5000, 3) + 3000, tolerance=5e-4)


def test_a_row_that_is_masked_out_attends_to_nothing():
    mask = torch.ones(6, 6, dtype=torch.bool).tril(-1)
    attend = Function(lambda x: F.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.2))
    assert_replays_as_pytorch(nn.Sequential(first_layer(False), attend), images)


ELEMENTWISE = [
    "relu",
    "leaky_relu",
    "silu",
    "softplus",
    "mish",
    "tanh",
    "sigmoid",
    "exp",
    "log",
    "roots",
    "where",
    "softmax",
    "log_softmax",
]


@pytest.mark.parametrize("name", [*ELEMENTWISE, "relu6 in place"])
def test_nan_and_infinity_go_where_pytorch_puts_them(name):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1e-30, -200, 60, 1, -1, 2, 3]).view(
        3, 2, 2
    )
    model = Function(lambda x, weight: (weight, UNARY[name](x)), torch.ones(1))
    step = lockstep.TrainStep(model, Spy(model), lambda outputs, _: outputs[0].sum(), replay=True)
    step(values)
    torch.testing.assert_close(step.outputs[1], UNARY[name](values), equal_nan=True)


def test_an_operation_with_no_rule_is_left_to_aten(left_to_aten):
    odd = Function(lambda x: x.cumsum(2).flip(1).sin() + x.amax(1, keepdim=True) + x[:, [0, 2, 2, 1]])
    assert_replays_as_pytorch(nn.Sequential(first_layer(True), odd, nn.Conv2d(4, 2, 1)), images)
    assert left_to_aten() >= {"cumsum", "flip", "sin", "amax", "index"}


def test_a_cast_to_bfloat16_rounds_also_when_it_is_fused():
    model = Function(lambda x, weight: (x * 3).bfloat16().float() * weight, torch.ones(1))
    step = lockstep.TrainStep(model, Spy(model), lambda outputs, _: outputs.sum(), replay=True)
    x = torch.randn(1000)
    step(x)
    assert step.outputs.equal((x * 3).bfloat16().float())
