"""What PyTorch's scripts commonly do around a step gives PyTorch's results."""

import io

import lockstep
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_model
from support.forked import on_ranks
from support.networks import assert_same_weights, batch, mlp, train_plainly
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

BATCHES = [batch(seed) for seed in range(6)]


def share(rank, size):
    return [(inputs[rank::size], targets[rank::size]) for inputs, targets in BATCHES]


def plainly(algorithm=torch.optim.AdamW, *args, batches=BATCHES):
    model = mlp()
    return train_plainly(model, algorithm(model.parameters(), *args), batches)


@on_ranks(2)
def test_each_weight_keeps_its_own_storage_and_its_earlier_views(rank, size):
    model = mlp()
    early = model.state_dict()
    step = lockstep.TrainStep(model, lockstep.optim.AdamW(model.parameters()))
    for inputs, targets in share(rank, size)[:3]:
        step(inputs, targets)
    model[0].share_memory()  # moves the memory of its storages
    for inputs, targets in share(rank, size)[3:]:
        step(inputs, targets)
    torch.testing.assert_close(early["4.weight"], plainly()[4].weight)
    assert_same_weights(model, plainly())

    torch.save(model[4].bias, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).untyped_storage().nbytes() == 3 * 4
    save_model(model, f"{rank}.safetensors")
    torch.testing.assert_close(load_file(f"{rank}.safetensors"), model.state_dict())


class InFullPrecision(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float())


@pytest.mark.parametrize("replay", [False, True])
def test_an_autocast_around_the_loop_covers_only_forward_passes_and_sees_each_update(replay):
    model, twin = (nn.Sequential(*mlp(), InFullPrecision(3, 3)) for _ in range(2))
    step = lockstep.TrainStep(model, lockstep.optim.SGD(model.parameters(), 0.5), replay=replay)
    with torch.autocast("cpu"):
        for inputs, targets in BATCHES:
            step(inputs, targets)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    train_plainly(torch.autocast("cpu")(lambda x: twin(x)), optimizer, BATCHES)
    assert_same_weights(model, twin, 5e-3 if replay else 1e-6)


@on_ranks(2)
def test_what_was_added_to_an_optimizers_step_runs(rank, size):
    calls = []

    class Counting(lockstep.optim.AdamW):
        def step(self):
            calls.append("override")
            super().step()

    for kind in ("override", "hook"):
        model = mlp()
        optimizer = (Counting if kind == "override" else lockstep.optim.AdamW)(model.parameters())
        if kind == "hook":
            optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
        step = lockstep.TrainStep(model, optimizer)
        for inputs, targets in share(rank, size):
            step(inputs, targets)
        assert calls.count(kind) == len(BATCHES)
        assert_same_weights(model, plainly())

    step = lockstep.TrainStep(model, optimizer := lockstep.optim.AdamW(model.parameters()))
    optimizer.register_step_pre_hook(print)
    with pytest.raises(lockstep.InputError, match="before making the TrainStep"):
        step(inputs, targets)


@on_ranks(2)
def test_a_model_may_be_wrapped_anew(rank, size):
    model = mlp()
    optimizer = lockstep.optim.AdamW(model.parameters())
    steps = []
    for inputs, targets in share(rank, size):
        steps.append(lockstep.TrainStep(model, optimizer))
        steps[-1](inputs, targets)
    assert_same_weights(model, plainly())
    with pytest.raises(lockstep.InputError, match="a later TrainStep"):
        steps[0](inputs, targets)
    unfinished = lockstep.TrainStep(model, optimizer, accumulate=2)
    unfinished(inputs, targets)
    with pytest.raises(lockstep.InputError, match="flush"):
        lockstep.TrainStep(model, optimizer)

    ddp = lockstep.DistributedDataParallel(mlp())
    ddp = lockstep.DistributedDataParallel(ddp.module)
    assert_same_weights(
        train_plainly(ddp, torch.optim.AdamW(ddp.parameters()), share(rank, size)).module, plainly()
    )


@on_ranks(2)
def test_state_from_before_the_model_was_sharded_is_kept(rank, size):
    for package in (lockstep.optim, torch.optim):
        model = mlp()
        train_plainly(model, optimizer := package.AdamW(model.parameters()), BATCHES[:3])
        step = lockstep.TrainStep(model, optimizer, shard="full")
        for inputs, targets in share(rank, size)[3:]:
            step(inputs, targets)
        lockstep.save(model, "model.safetensors")
        torch.testing.assert_close(load_file("model.safetensors"), plainly().state_dict())
    with pytest.raises(lockstep.InputError, match="Adafactor needs whole parameters"):
        lockstep.TrainStep(model := mlp(), torch.optim.Adafactor(model.parameters()), shard="full")


def test_a_new_parameter_never_gets_the_state_of_an_old_one():
    optimizer = lockstep.optim.Adam([torch.zeros(3)], lr=1)
    for sign in (1, -1) * 10:
        optimizer.param_groups[0]["params"] = []
        optimizer.step()
        optimizer.param_groups[0]["params"] = [torch.zeros(3)]
        optimizer.param_groups[0]["params"][0].grad = torch.full((3,), float(sign))
        optimizer.step()
        assert optimizer.param_groups[0]["params"][0].tolist() == pytest.approx([-sign] * 3)


@on_ranks(2)
def test_backward_raises_locksteps_own_errors_unless_a_scaler_wants_the_overflow(rank, size):
    ddp = lockstep.DistributedDataParallel(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(ddp.parameters())
    inputs, before = torch.tensor([torch.inf if rank else 1.0]), ddp.module.weight.item()
    with pytest.raises(lockstep.NonFiniteError, match="gradient of weight"):
        ddp(inputs).backward()
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(ddp(inputs)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), ddp.module.weight.item()) == (4, before)


@on_ranks(2)
def test_a_rank_with_no_samples_still_runs_a_sync_batch_norm(rank, size):
    class Counting(nn.SyncBatchNorm):  # PyTorch's own needs a GPU
        def forward(self, x):
            torch.distributed.all_reduce(self.num_batches_tracked.fill_(len(x)))
            return x

    model = nn.Sequential(*mlp(), Counting(3))
    step = lockstep.TrainStep(model, lockstep.optim.AdamW(model.parameters()))
    for inputs, targets in BATCHES:
        step(inputs[: 8 * rank], targets[: 8 * rank])
    assert model[5].num_batches_tracked == 8
    assert_same_weights(model[:5], plainly())


@on_ranks(2)
def test_gradients_stay_local_while_ddps_flag_is_off(rank, size):
    ddp = lockstep.DistributedDataParallel(nn.Linear(1, 1))
    for is_synced, gradient in ((False, 2 * rank), (True, 2)):
        ddp.require_backward_grad_sync = is_synced
        ddp(torch.tensor([2.0 * rank])).backward()
        assert ddp.module.weight.grad.item() == gradient


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "prefetch_factor": 1, "persistent_workers": True}]
)
def test_a_loader_gives_a_data_loaders_batches_of_a_subset(options):
    whole = TensorDataset(*batch(0, 20), torch.arange(20))
    dataset = Subset(Subset(whole, torch.arange(19, 2, -1)), [-1, 0, 5, 5, 3])
    ours = lockstep.Loader(dataset, 2, shuffle=False, **options)
    torch.testing.assert_close(list(ours), list(DataLoader(dataset, 2)))


def test_a_rate_may_miss_zero_by_rounding():
    optimizer = lockstep.optim.SGD((model := mlp()).parameters(), 0.1)
    train_plainly(model, optimizer, BATCHES, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 0, 4).step)
    assert -1e-15 < optimizer.param_groups[0]["lr"] < 0


def test_a_schedule_may_compute_with_numpy(tmp_path):
    def run(steps):
        optimizer = lockstep.optim.SGD((model := mlp()).parameters(), 1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, np.exp)
        checkpoints = lockstep.Checkpointer(tmp_path, model, optimizer, objects=scheduler)
        for done in range(checkpoints.resume(), steps):
            optimizer.step()
            scheduler.step()
            checkpoints.save(done + 1)
        return optimizer.param_groups[0]["lr"]

    assert [run(2), run(2), run(3)] == [np.exp(2), np.exp(2), np.exp(3)]


@on_ranks(2)
def test_a_float16_run_resumes_with_its_loss_scale(rank, size):
    def large_loss(outputs, targets):
        return 8 * nn.functional.cross_entropy(outputs, targets)

    def run(folder, stop, resume_first=False, shard="optimizer"):
        optimizer = lockstep.optim.AdamW((model := mlp()).parameters(), 0.01)
        checkpoints = lockstep.Checkpointer(folder, model, optimizer)
        done = checkpoints.resume() if resume_first else 0
        step = lockstep.TrainStep(model, optimizer, large_loss, autocast=torch.float16, shard=shard)
        done = done if resume_first else checkpoints.resume()
        losses = [step(*share(rank, size)[0]).item() for _ in range(done, stop)]
        checkpoints.save(stop)
        checkpoints.wait()
        return losses

    unbroken = run("unbroken", 12)
    assert unbroken[0] == unbroken[1] and unbroken[7] != unbroken[8], "steps overflow at first, and then none"
    assert (
        run("broken", 8) + run("broken", 10, resume_first=True, shard="full") + run("broken", 12) == unbroken
    )


def test_a_float16_scale_falls_as_far_as_a_gradient_of_the_mean_needs():
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer, before = lockstep.optim.SGD(model.parameters(), 1), model.weight.item()
    step = lockstep.TrainStep(
        model, optimizer, lambda outputs, _: outputs.float().mean(), autocast=torch.float16
    )
    for _ in range(30):
        if model.weight.item() == before:
            step(torch.full((1024, 1), 512.0))  # their sum is beyond float16
    assert model.weight.item() == pytest.approx(before - 512)
