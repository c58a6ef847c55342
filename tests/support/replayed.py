"""Compares steps under replay with plain PyTorch in float64."""

import copy

import lockstep
import torch
from torch import nn


class Function(nn.Module):
    """A function of the input and of some parameters."""

    def __init__(self, function, *tensors):
        super().__init__()
        self.function = function
        self.tensors = nn.ParameterList(tensors)

    def forward(self, x):
        return self.function(x, *self.tensors)


class Spy(torch.optim.Optimizer):
    """Keeps the gradients, and changes nothing."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        self.gradients = [
            p.grad if p.grad is None else p.grad.clone() for p in self.param_groups[0]["params"]
        ]


def weighted_sum(outputs, weights):
    return (outputs * weights).sum() / len(outputs)


def assert_near(actual, exact, rounded, tolerance, what):
    """Within a share of the largest element and of 1, or about as near as PyTorch's `rounded` result is."""
    if exact is None:
        assert actual is None, what
        return
    exact = exact.detach().double()
    allowed = tolerance * max(1, exact.abs().max().item()) + 4 * (rounded - exact).abs().max().item()
    torch.testing.assert_close(
        actual.double(), exact, rtol=0, atol=allowed, msg=lambda text: f"{what}: {text}"
    )


def assert_replays_as_pytorch(
    model, make_inputs, steps=2, tolerance=2e-5, loss_fn=weighted_sum, targets=None, **options
):
    """Checks each step's outputs, loss, gradients, buffers and random stream. Returns the TrainStep."""
    twins = {torch.float64: copy.deepcopy(model).double(), torch.float32: copy.deepcopy(model)}
    spy = Spy(model)
    step = lockstep.TrainStep(model, spy, loss_fn, replay=True, **options)
    names = ["outputs", "loss", *dict(model.named_parameters()), *dict(model.named_buffers())]

    def run_twin(dtype, seed):
        twin = twins[dtype]
        twin.zero_grad()
        torch.manual_seed(seed)
        with torch.autocast("cpu", enabled="autocast" in options):
            outputs = twin(inputs.to(dtype) if inputs.is_floating_point() else inputs)
            state = torch.get_rng_state()
            wanted = targets(outputs) if targets else torch.randn(outputs.shape)
            loss = loss_fn(outputs, wanted.to(dtype) if wanted.is_floating_point() else wanted)
        loss.backward()
        return [outputs, loss, *(p.grad for p in twin.parameters()), *twin.buffers()], wanted, state

    for seed in range(steps):
        torch.manual_seed(1000 + seed)
        inputs = make_inputs()
        exact, wanted, state = run_twin(torch.float64, seed)
        rounded, _, _ = run_twin(torch.float32, seed)
        torch.manual_seed(seed)
        loss = step(inputs, wanted)
        assert torch.get_rng_state().equal(state)
        actual = [step.outputs, loss, *spy.gradients, *model.buffers()]
        for name, *results in zip(names, actual, exact, rounded, strict=True):
            assert_near(*results, tolerance * (step.outputs.numel() ** 0.5 if name == "loss" else 1), name)
    assert step.replay_status.eager == 0
    return step
