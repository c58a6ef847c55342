"""PyTorch's own distributed features give one process's results on the lockstep back end."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from support.forked import noise, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def small_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, 12), nn.ReLU(), nn.Linear(12, 5))


def train(model, ranks, optimizer=None):
    """Five steps on the batches of `ranks`."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in range(5):
        optimizer.zero_grad()
        model(torch.cat([noise(100 * step + rank, 20, 10) for rank in ranks])).square().mean().backward()
        optimizer.step()
    return model


def whole(model):
    return {
        name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in model.state_dict().items()
    }


@on_ranks(3)
def test_ddp(rank, size):
    expected = whole(train(small_model(), range(size)))
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True, "bucket_cap_mb": 1e-4}):
        assert_close(
            whole(train(DistributedDataParallel(small_model(rank), **options), [rank]).module), expected
        )
    model = DistributedDataParallel(small_model(rank))
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
    assert_close(whole(train(model, [rank], zero).module), expected)


@on_ranks(2)
def test_ddp_hooks_that_communicate_in_callbacks(rank, size):
    expected = whole(train(small_model(), range(size)))
    power = powerSGD_hook.PowerSGDState(None, 5, start_powerSGD_iter=2, min_compression_rate=0.1)
    for state, hook in [(None, default_hooks.fp16_compress_hook), (power, powerSGD_hook.powerSGD_hook)]:
        model = DistributedDataParallel(small_model(rank))
        model.register_comm_hook(state, hook)
        assert_close(whole(train(model, [rank]).module), expected, atol=5e-3, rtol=0)


@on_ranks(2)
def test_ddp_with_uneven_inputs_and_sparse_gradients(rank, size):
    table = DistributedDataParallel(nn.Embedding(4, 1, sparse=True))
    table(torch.tensor([rank, 3])).sum().backward()
    assert table.module.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0, 1]

    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    with Join([model]):
        for _ in range(2 + rank):
            model(torch.ones(1)).backward()
    assert model.module.weight.grad.item() == [2, 1.5][rank]


@on_ranks(4)
def test_fsdp2_on_a_mesh_with_checkpoints(rank, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = small_model()
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh)
    expected = whole(train(small_model(), range(size)))
    assert_close(whole(train(model, [rank])), expected)

    dcp.save(model.state_dict(), checkpoint_id="plain")
    dcp.async_save(model.state_dict(), checkpoint_id="background").result()
    for name in ("plain", "background"):
        resharded = fully_shard(small_model(1), mesh=init_device_mesh("cpu", (size,)))
        dcp.load(resharded.state_dict(), checkpoint_id=name)
        assert_close(whole(resharded), expected)


@on_ranks(2)
def test_tensor_parallelism(rank, size):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(small_model(), init_device_mesh("cpu", (size,)), plan)
    assert_close(whole(train(model, [0])), whole(train(small_model(), [0])))


@on_ranks(2)
def test_pipelining(rank, size):
    inputs, targets, plain = noise(0, 8, 10), noise(1, 8, 5), small_model()
    nn.functional.mse_loss(plain(inputs), targets).backward()
    part = small_model()[2:] if rank else small_model()[:2]
    schedule = ScheduleGPipe(PipelineStage(part, rank, size, torch.device("cpu")), 4, nn.functional.mse_loss)
    schedule.step(target=targets) if rank else schedule.step(inputs)
    assert_close(part[0].weight.grad, plain[2 * rank].weight.grad)


@on_ranks(2)
def test_differentiable_collectives(rank, size):
    value = torch.tensor([rank + 1.0], requires_grad=True)
    (differentiable.all_reduce(value) * torch.cat(differentiable.all_gather(value)).prod()).backward()
    # Each rank has (a + b)ab, whose derivatives at (1, 2) are 8 and 5.
    assert value.grad.item() == 2 * [8, 5][rank]
    dist.barrier()
