"""Whatever a model's own code does, replay gives the results of eager steps, or says that it may not have."""

import copy
import random

import lockstep
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.forked import noise, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, middle=lambda self, x: x):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Dropout(0.2))
        self.last = nn.Linear(20, 3)
        self.middle, self.factor, self.calls, self.rng = middle, 1.0, 0, random.Random(0)
        self.mask, self.scales = torch.ones(20), [1.0]

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def batch(index, size=8):
    return noise(index, size, 6), noise(index, size, 3).argmax(1)


def train(model, replay, steps=14, between=lambda model, index: None, batches=batch, **options):
    torch.manual_seed(1)
    optimizer = lockstep.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    step = lockstep.TrainStep(model, optimizer, replay=replay, **options)
    losses = []
    for index in range(steps):
        between(model, index)
        losses.append(step(*batches(index)))
        scheduler.step()
    return {
        "losses": torch.stack(losses),
        "random": torch.get_rng_state(),
        **model.state_dict(),
    }, step.replay_status


def assert_as_eager(model, **options):
    expected, _ = train(copy.deepcopy(model), False, **options)
    actual, status = train(model, True, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return status


def test_a_steady_step_is_compiled_once_and_recorded_ever_more_seldom():
    status = assert_as_eager(Net(), steps=60, replay_check_every=16)
    assert (status.programs_compiled, status.recorded, status.repeated, status.notes) == (1, 13, 47, [])


def test_the_bits_do_not_depend_on_which_steps_were_recorded():
    always, status = train(Net(), True, 30, replay_check_every=1)
    assert status.repeated == 0
    torch.testing.assert_close(train(Net(), True, 30, replay_check_every=8)[0], always, rtol=0, atol=0)


CHANGES = {
    "mode": lambda model: model.first[1].eval(),
    "frozen": lambda model: model.first[0].requires_grad_(False),
    "buffer": lambda model: setattr(model.first[1], "running_mean", torch.ones(20)),
    "attribute": lambda model: setattr(model, "mask", torch.full((20,), 0.5)),
    "attribute's values": lambda model: model.mask.mul_(0.5),
    "number": lambda model: setattr(model.first[3], "p", 0.6),
    "item of a list": lambda model: model.scales.__setitem__(0, 0.5),
    "function": lambda model: setattr(model, "middle", lambda self, x: -x),
    "hook": lambda model: model.last.register_forward_hook(lambda _, __, outputs: outputs * 2),
    "layer": lambda model: model.first.__setitem__(2, nn.ReLU()),
    "weights": lambda model: model.last.weight.detach().mul_(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect_at_once(change):
    def between(model, index):
        if index == 15:
            CHANGES[change](model)

    status = assert_as_eager(
        Net(lambda self, x: x * self.mask * self.scales[0]), steps=20, between=between, replay_check_every=100
    )
    assert status.repeated > 0
    assert status.notes == []


def test_each_shape_has_its_own_program_and_a_batch_may_lie_anywhere():
    inputs, targets = batch(0, 400)

    def batches(index):
        return inputs[9 * index :][: 7 + index % 2], targets[9 * index :][: 7 + index % 2]

    status = assert_as_eager(Net(), steps=30, batches=batches, replay_check_every=100)
    assert (status.programs_compiled, status.repeated > 0) == (2, True)


def test_accumulation_and_clipping():
    assert (
        assert_as_eager(Net(), steps=36, accumulate=3, max_grad_norm=0.3, replay_check_every=100).repeated > 0
    )


def count_calls(self, x):
    self.calls += 1
    return x * 2 if self.calls > 11 else x


def test_a_counter_in_forward_is_followed():
    model = Net(count_calls)
    assert assert_as_eager(model, replay_check_every=100).programs_compiled == 2
    assert model.calls == 14


def test_an_attribute_that_forward_toggles_is_followed():
    def toggle(self, x):
        self.factor = -self.factor
        return x * self.factor

    assert assert_as_eager(Net(toggle), steps=40, replay_check_every=100).repeated == 0


def test_an_attribute_of_the_loss_takes_effect_at_once():
    loss_fn = nn.CrossEntropyLoss()

    def between(model, index):
        loss_fn.label_smoothing = 0.3 * (index >= 15)

    assert assert_as_eager(Net(), steps=20, between=between, loss_fn=loss_fn, replay_check_every=100).repeated


def test_a_constant_that_changes_unseen_is_reported_and_then_followed(capfd):
    outside = {}

    def between(model, index):
        outside["factor"] = 1 + (index >= 15) + (index >= 30)

    model = Net(lambda self, x: x * outside["factor"])
    _, status = train(model, True, 31, between, replay_check_every=100)
    assert status.programs_compiled == 3
    assert capfd.readouterr().err.count("may have missed for the last 7 steps") == 1


def test_a_branch_on_the_hosts_random_numbers_is_followed():
    status = assert_as_eager(Net(lambda self, x: x if self.rng.random() < 0.5 else -x), steps=30)
    assert status.programs_compiled == 2


IN_PIECES = {
    "_local_scalar_dense": lambda self, x: x * 2 if x.sum() > 0 else x,
    "index": lambda self, x: x + x[x > 0].mean(),
    "uniform_": lambda self, x: x + torch.empty_like(x).uniform_(),
}


@pytest.mark.parametrize("name", IN_PIECES)
def test_a_step_that_needs_a_value_runs_in_pieces_and_says_why_once(name, capfd):
    status = assert_as_eager(Net(IN_PIECES[name]), replay_check_every=100)
    assert (status.repeated, status.eager) == (0, 0)
    assert capfd.readouterr().err.count(f"aten::{name} cannot be recorded") == 1


def refill(self, x):
    scratch = torch.empty(20)
    array = scratch.numpy()
    for value in (2, 0.3):
        array[:] = value
        x = x * scratch
    return x


DIRECT = {
    "tolist": lambda self, x: x * x.tolist()[0][0],
    "numpy": lambda self, x: x * float(np.abs(x.detach().numpy()).mean()),
    "item, then tolist": lambda self, x: x * (x.sum().item() != 0) * (x * 2).tolist()[0][0],
}


@pytest.mark.parametrize("name", DIRECT)
def test_a_step_that_reaches_memory_directly_runs_eagerly_and_says_why_once(name, capfd):
    assert assert_as_eager(Net(DIRECT[name])).eager == 14
    assert capfd.readouterr().err.count("replay is off, because the step reaches a tensor's memory") == 1


def test_a_constant_that_always_changes_ends_replay():
    def between(model, index):
        model.factor = 1 + index / 1000

    status = assert_as_eager(Net(lambda self, x: x * self.factor), steps=110, between=between)
    assert status.eager > 0
    assert "new shapes or constants" in status.notes[0]


def test_a_tensor_that_the_model_keeps_has_each_steps_values():
    def keep(self, x):
        self.kept = x.detach()
        return x

    model, seen = Net(keep), []
    assert_as_eager(model, between=lambda own, index: index and seen.append(own.kept), replay_check_every=100)
    torch.testing.assert_close(seen[13:], seen[:13], rtol=1e-4, atol=1e-4)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


OTHER_CODE = {
    "checkpoint": lambda self, x: checkpoint(lambda y: F.dropout(y, 0.5).tanh(), x, use_reentrant=False),
    "reentrant checkpoint": lambda self, x: checkpoint(
        lambda y: F.dropout(y, 0.5).tanh(), x, use_reentrant=True
    ),
    "custom backward": lambda self, x: Reverse.apply(x),
    "penalty": lambda self, x: x + torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0],
    "literal": lambda self, x: x * torch.tensor([self.rng.random()] * 20),
    "numpy literal": lambda self, x: x * torch.from_numpy(np.full(20, self.rng.random(), np.float32)),
    "refilled array": refill,
    "noise": lambda self, x: x + torch.randn_like(x) * torch.rand(20),
    "float64": lambda self, x: (x.double() ** 2).float(),
    "complex": lambda self, x: torch.fft.fft(x).real / 5,
    "sparse": lambda self, x: x @ torch.eye(20).to_sparse(),
}


@pytest.mark.parametrize("name", OTHER_CODE)
def test_other_ways_to_write_a_model(name):
    assert_as_eager(Net(OTHER_CODE[name]), replay_check_every=100)


def test_a_bad_batch_is_an_error_after_which_training_goes_on():
    model = Net()
    step = lockstep.TrainStep(
        model, lockstep.optim.SGD(model.parameters(), 0.1), replay=True, replay_check_every=100
    )
    inputs, targets = batch(0)
    for _ in range(12):
        step(inputs, targets)
        weights = model.last.weight.clone()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            step(inputs[:, :5], targets)
        with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
            step(inputs, targets + 3)
        with pytest.raises(lockstep.NonFiniteError):
            step(inputs / 0, targets)
        assert model.last.weight.equal(weights)
    assert step(inputs, targets) < 1


@on_ranks(2)
def test_ranks_may_record_at_different_steps(rank, size):
    status = assert_as_eager(
        Net(), steps=30, batches=lambda i: batch(i + rank, 8 + rank * (i == 17)), replay_check_every=8
    )
    assert status.programs_compiled == 1 + rank


@on_ranks(2)
def test_a_parameter_that_fills_its_bucket_is_replayed_whole(rank, size):
    model = nn.Linear(32, 32, bias=False)
    status = assert_as_eager(model, batches=lambda i: (noise(i, 8, 32), batch(i)[1]), replay_check_every=100)
    assert (status.notes, status.repeated > 0) == ([], True)


@on_ranks(2)
def test_a_model_may_communicate(rank, size):
    def centre(self, x):
        mean = x.detach().mean(0)
        dist.all_reduce(mean)
        return x - mean

    status = assert_as_eager(Net(centre), batches=lambda i: batch(i + rank), replay_check_every=100)
    assert (status.repeated, status.eager) == (0, 0)
