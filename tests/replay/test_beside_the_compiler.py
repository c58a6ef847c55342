"""Replay records through the dispatch key of fake tensors, and must leave PyTorch's uses of them working."""

import lockstep
import torch
from support.forked import on_ranks
from support.networks import assert_same_weights, batch, mlp, train_plainly
from torch import nn
from torch._subclasses import fake_tensor

BATCHES = [batch(seed) for seed in range(3)]


def network():
    return nn.Sequential(*mlp(), nn.BatchNorm1d(3))


def assert_replays(wrap):
    model, twin = network(), network()
    step = lockstep.TrainStep(wrap(model), lockstep.optim.SGD(model.parameters(), 0.1), replay=True)
    for inputs, targets in BATCHES:
        step(inputs, targets)
    assert_same_weights(model, train_plainly(twin, torch.optim.SGD(twin.parameters(), 0.1), BATCHES))
    return step.replay_status


@on_ranks(1)
def test_fake_tensors_and_the_compiler_work_after_a_replayed_step(rank, size):
    assert assert_replays(lambda model: model).recorded == 3
    # Later releases also have fake tensors in C++, whose fallback replay has displaced.
    for name in {"FakeTensorMode", "CppFakeTensorMode"} & set(vars(fake_tensor)):
        with getattr(fake_tensor, name)():
            product = torch.ones(2**20, 3) @ torch.ones(3, 2**20)  # 4 TiB, if it were real
        assert fake_tensor.is_fake(product) and product.shape == (2**20, 2**20) and product.is_cpu
    compiled = torch.compile(mlp(), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(BATCHES[0][0]), mlp()(BATCHES[0][0]))


@on_ranks(1)
def test_a_compiled_model_is_replayed(rank, size):
    assert assert_replays(torch.compile).recorded == 3
    with torch.no_grad():
        torch.testing.assert_close(
            lockstep.Replayer(torch.compile(mlp()))(BATCHES[0][0]), mlp()(BATCHES[0][0])
        )


@on_ranks(1)  # FakeTensorMode invents a GPU, whose autograd thread would keep later tests from forking
def test_a_forward_pass_may_write_to_fake_tensors(rank, size):
    def trace(*_):
        with fake_tensor.FakeTensorMode():
            torch.empty(5).add_(1)

    assert_replays(lambda model: model.register_forward_hook(trace) and model)
