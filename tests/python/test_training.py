"""DistributedDataParallel, TrainStep, optimizers and sharding, against one process of plain PyTorch."""

import copy
import gc
import os
import signal
import time
import weakref

import lockstep
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from support.forked import noise, on_ranks
from support.networks import assert_same_weights, batch, mlp, train_plainly
from torch import nn

BATCHES = [batch(seed) for seed in range(6)]
OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "betas": (0.8, 0.9)}),
]


def reference(name="AdamW", batches=BATCHES, **options):
    model = mlp()
    return train_plainly(model, getattr(torch.optim, name)(model.parameters(), **options), batches)


def share(rank, size):
    return [(inputs[rank::size], targets[rank::size]) for inputs, targets in BATCHES]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_an_optimizer_and_pytorchs_take_over_each_others_state(name, options):
    model, state = mlp(), None
    for index, package in enumerate([lockstep.optim, torch.optim, lockstep.optim]):
        optimizer = getattr(package, name)(model.parameters(), **options)
        if state:
            optimizer.load_state_dict(state)
        train_plainly(model, optimizer, BATCHES[2 * index : 2 * index + 2])
        state = optimizer.state_dict()
    assert_same_weights(model, reference(name, **options))


@on_ranks(3)
def test_a_step_takes_the_mean_over_unequal_batches_with_any_optimizer(rank, size):
    for name, options in OPTIMIZERS:
        for package in (lockstep.optim, torch.optim):
            model = mlp(rank)
            step = lockstep.TrainStep(model, getattr(package, name)(model.parameters(), **options))
            for inputs, targets in BATCHES:
                step(inputs.split([7, 1, 0])[rank], targets.split([7, 1, 0])[rank])
            assert_same_weights(model, reference(name, **options))


@on_ranks(2)
def test_a_scheduler_moves_the_rate_and_the_momentum(rank, size):
    model, twin = mlp(), mlp()
    optimizers = [lockstep.optim.AdamW(model.parameters()), torch.optim.AdamW(twin.parameters())]
    ours, theirs = (torch.optim.lr_scheduler.OneCycleLR(each, 0.05, total_steps=7) for each in optimizers)
    step = lockstep.TrainStep(model, optimizers[0], replay=True)
    for inputs, targets in share(rank, size):
        step(inputs, targets)
        ours.step()
    assert_same_weights(model, train_plainly(twin, optimizers[1], BATCHES, theirs.step))

    with pytest.raises(lockstep.InputError, match="gather_state"):
        optimizers[0].state_dict()
    optimizers[0].gather_state()
    torch.testing.assert_close(optimizers[0].state_dict()["state"], optimizers[1].state_dict()["state"])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, shift):
        return {"logits": self.body(x + shift), "extra": (x.sum(), "text")}


@pytest.mark.parametrize("pack", [lambda x: (x - 1, torch.ones(5)), lambda x: {"x": x - 2, "shift": 2}])
def test_inputs_and_outputs_may_be_tuples_or_dicts(pack):
    model = TwoHeads()
    optimizer = lockstep.optim.AdamW(model.parameters())
    step = lockstep.TrainStep(model, optimizer, lambda out, y: F.cross_entropy(out["logits"], y), replay=True)
    for inputs, targets in BATCHES:
        step(pack(inputs), targets)
    assert_same_weights(model.body, reference())
    assert step.outputs["logits"].shape == (8, 3) and step.outputs["extra"][0].dim() == 0


@on_ranks(2)
def test_ddp_averages_whether_it_or_the_model_is_called_and_accumulates_under_no_sync(rank, size):
    model = mlp(rank)
    ddp = lockstep.DistributedDataParallel(model, device_ids=None, find_unused_parameters=False)
    optimizer = torch.optim.AdamW(ddp.parameters())
    for inputs, targets in share(rank, size):
        optimizer.zero_grad()
        with ddp.no_sync():
            (F.cross_entropy(ddp(inputs[:2]), targets[:2]) / 2).backward()
        (F.cross_entropy(model(inputs[2:]), targets[2:]) / 2).backward()
        optimizer.step()
    assert_same_weights(ddp.module, reference())
    assert "module.0.weight" in ddp.state_dict()

    average = copy.deepcopy(ddp)
    assert average.eval()(inputs).equal(ddp(inputs))
    with pytest.raises(lockstep.InputError, match="does not average"):
        average.train()(inputs)


@on_ranks(2)
def test_ranks_with_fewer_batches_join(rank, size):
    own = share(rank, size)[: 6 - 2 * rank]
    model = mlp()
    step = lockstep.TrainStep(model, lockstep.optim.AdamW(model.parameters()))
    for inputs, targets in own:
        step(inputs, targets)
    step.join()
    assert_same_weights(model, reference(batches=BATCHES[:4] + share(0, size)[4:]))

    ddp = lockstep.DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
    train_plainly(ddp, optimizer, own)
    ddp.join(optimizer.step)
    twin = reference("SGD", BATCHES[:4], lr=0.1)
    assert_same_weights(
        ddp.module, train_plainly(twin, torch.optim.SGD(twin.parameters(), 0.05), share(0, size)[4:])
    )


@on_ranks(2)
def test_errors_are_exceptions_on_every_rank_and_training_goes_on(rank, size):
    model = mlp()
    with pytest.raises(lockstep.InputError, match="differs between ranks"):
        lockstep.DistributedDataParallel(nn.Linear(2, 2 + rank))
    with pytest.raises(lockstep.InputError, match="without PyTorch's wrapper"):
        lockstep.TrainStep(nn.parallel.DistributedDataParallel(mlp()), lockstep.optim.SGD(model.parameters()))
    step = lockstep.TrainStep(model, lockstep.optim.AdamW(model.parameters()))
    for inputs, targets in share(rank, size):
        with pytest.raises(lockstep.NonFiniteError, match="on rank 1"):
            step(inputs * (torch.nan if rank else 1), targets)
        step(inputs, targets)
    assert_same_weights(model, reference())


@on_ranks(2)
def test_ctrl_c_ends_the_wait_of_a_step_and_of_a_backward_pass(rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wrap in ("step", "ddp"):
        model, group = mlp(), dist.new_group()
        optimizer = lockstep.optim.SGD(model.parameters())
        if wrap == "step":
            step = lockstep.TrainStep(model, optimizer, group=group)
        else:
            ddp = lockstep.DistributedDataParallel(model, process_group=group)
        pids = [None] * size
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                step(*BATCHES[0]) if wrap == "step" else train_plainly(ddp, optimizer, BATCHES)
        else:
            time.sleep(0.5)
            os.kill(pids[0], signal.SIGINT)
        dist.barrier()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(11, 8)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, x):
        x = self.tokens(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


@on_ranks(2)
def test_a_sharded_model_trains_evaluates_and_saves_as_a_whole_one(rank, size):
    tokens = [(noise(seed, 6, 4, 11).argmax(2), noise(seed, 6, 11).argmax(1)) for seed in range(4)]
    twin = Tied()
    train_plainly(twin, torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9), tokens)
    whole = sum(parameter.numel() for parameter in twin.parameters())
    for replay in (False, True):
        model = Tied()
        optimizer = lockstep.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        step = lockstep.TrainStep(model, optimizer, shard="full", replay=replay)
        for inputs, targets in tokens:
            step(inputs[rank::size], targets[rank::size])
        assert sum(parameter.numel() for parameter in model.parameters()) < 0.6 * whole
        lockstep.save(model, "model.safetensors")
        torch.testing.assert_close(load_file("model.safetensors"), twin.state_dict(), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(model(inputs), twin(inputs), rtol=1e-4, atol=1e-4)
        score = lockstep.evaluate(
            model, torch.utils.data.TensorDataset(inputs[:5], targets[:5]), batch_size=2
        )
        assert score.loss == pytest.approx(F.cross_entropy(twin(inputs[:5]), targets[:5]).item(), rel=1e-4)
        for partial in (model, model.blocks[0], optimizer):
            with pytest.raises(lockstep.InputError, match="sharded"):
                partial.state_dict()


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_a_model_that_was_trained_is_freed(shard):
    model = mlp()
    lockstep.TrainStep(model, lockstep.optim.SGD(model.parameters()), shard=shard, replay=True)(*BATCHES[0])
    left = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [each() for each in left] == [None, None]


@pytest.mark.parametrize("start", ["pass", "dist.init_process_group('gloo')"])
def test_a_script_needs_no_process_group_of_lockstep(jobs, start):
    script = jobs.write(f"""
        import lockstep, torch, torch.distributed as dist
        {start}
        line = lockstep.DistributedDataParallel(torch.nn.Linear(1, 1))
        line(torch.tensor([2.0 * rank])).backward()
        tell(f"rank{{rank}}", [lockstep.init().rank, lockstep.init().size, line.module.weight.grad.item()])
        lockstep.init().barrier()
    """)
    jobs.run("--nproc-per-node 2", script).succeeds()
    assert [jobs.told("rank0"), jobs.told("rank1")] == [[0, 2, 1], [1, 2, 1]]


@on_ranks(2)
def test_what_was_made_before_the_process_group_does_not_go_on_alone(rank, size):
    dist.destroy_process_group()
    model = mlp()
    step = lockstep.TrainStep(model, lockstep.optim.SGD(model.parameters()))
    ddp, loader = lockstep.DistributedDataParallel(mlp()), lockstep.Loader(range(4))
    dist.init_process_group("lockstep", f"file://{os.getcwd()}/late", rank=rank, world_size=size)
    for use in (lambda: step(*BATCHES[0]), lambda: ddp(BATCHES[0][0]), lambda: list(loader)):
        with pytest.raises(lockstep.InputError, match="before init_process_group"):
            use()


def test_a_model_or_loss_that_cannot_work_is_an_exception():
    def step_of(model, **options):
        return lockstep.TrainStep(model, lockstep.optim.SGD(model.parameters(), fused=True), **options)

    with pytest.raises(lockstep.InputError, match="weight has no shape yet"):
        step_of(nn.LazyLinear(3))
    with pytest.raises(TypeError, match="not float"):
        step_of(mlp(), loss_fn=lambda *_: 1.0)(*BATCHES[0])
    circular = mlp()
    circular[0].parent = circular
    with pytest.raises(RecursionError):
        step_of(circular)
