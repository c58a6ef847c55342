"""The loader, the sampler and exact metrics."""

import gzip
import random

import lockstep
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.fashion import FASHION
from support.forked import on_ranks
from support.networks import batch, mlp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

NUMBERS = TensorDataset(torch.arange(13), -torch.arange(13))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return {"index": index, "noise": torch.rand(()) + random.random()}


def of_all_ranks(own):
    lists = [None] * dist.get_world_size()
    dist.all_gather_object(lists, own)
    return lists


@on_ranks(3)
def test_each_epoch_has_every_sample_once_in_a_new_order_whatever_fetches_it(rank, size):
    sampler = lockstep.DistributedSampler(Noisy(), 2, seed=5)
    loaders = [
        (lockstep.Loader(NUMBERS, 2, seed=5), 0),
        (lockstep.Loader(Noisy(), 2, seed=5), "index"),
        (lockstep.Loader(Noisy(), 2, seed=5, num_workers=1), "index"),
        (DataLoader(Noisy(), batch_sampler=sampler, collate_fn=sampler.collate_fn), "index"),
    ]
    seen = [[[each[key].tolist() for each in loader] for _ in range(2)] for loader, key in loaders]
    assert seen == [seen[0]] * 4 and seen[0][0] != seen[0][1]
    for epoch in seen[0]:
        assert [len(indices) for indices in epoch] == [2, 2, rank == 0]
        assert sorted(i for own in of_all_ranks(epoch) for indices in own for i in indices) == list(range(13))


@on_ranks(2)
def test_pytorchs_sampler_gives_the_batches_of_a_dataloader(rank, size):
    sampler = DistributedSampler(NUMBERS)
    theirs = DataLoader(NUMBERS, 3, sampler=sampler)
    for dataset, workers in ((NUMBERS, 0), (list(NUMBERS), 0), (list(NUMBERS), 1)):
        ours = lockstep.Loader(dataset, 3, sampler=sampler, num_workers=workers)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            torch.testing.assert_close(list(ours), list(theirs))


def test_workers_go_on_from_the_batch_in_hand_with_the_same_random_transforms():
    before = torch.get_rng_state()
    loader = lockstep.Loader(Noisy(), 2, num_workers=2)
    batches = iter(loader)
    next(batches), next(batches)
    resumed = lockstep.Loader(Noisy(), 2, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    rest = list(batches)
    assert len(rest) == 5 and torch.get_rng_state().equal(before)
    torch.testing.assert_close(list(resumed), rest)


def test_weights_and_orders_choose_the_samples():
    weighted = lockstep.Loader(NUMBERS, 13, weights=[index in (3, 4) for index in range(13)])
    assert set(next(iter(weighted))[0].tolist()) == {3, 4}
    ordered = lockstep.Loader(NUMBERS, 2, order=lambda seed: [7, 7, 1])
    assert [inputs.tolist() for inputs, _ in ordered] == [[7, 7], [1]]


def test_files_are_read_transformed_and_normalised():
    splits = lockstep.data.open(FASHION, mean=[0.5], std=[0.25])
    with gzip.open(FASHION / "t10k-images-idx3-ubyte.gz") as file:
        first = torch.frombuffer(bytearray(file.read(16 + 784)[16:]), dtype=torch.uint8).view(1, 28, 28)
    assert (len(splits.train), len(splits.valid), splits.classes) == (60_000, 10_000, 10)
    torch.testing.assert_close(splits.valid.to(lockstep.pick_device("cpu"))[0][0], (first / 255 - 0.5) / 0.25)
    crop = lockstep.data.Transform(size=20)
    inputs, _ = next(
        iter(lockstep.Loader(lockstep.data.images(first[None], torch.tensor([9]), transform=crop)))
    )
    torch.testing.assert_close(inputs[0], first[:, 4:24, 4:24] / 255)
    with pytest.raises(lockstep.InputError, match="nowhere"):
        lockstep.data.open("/nowhere")


@on_ranks(3)
def test_evaluation_counts_each_sample_once_with_rank_zeros_buffers(rank, size):
    twin, model = (nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout().eval()) for _ in range(2))
    model[1].running_mean += rank
    for count in (1, 7):
        inputs, targets = batch(0, count)
        logits = twin.eval()(inputs)
        expected = (
            F.cross_entropy(logits, targets).item(),
            (logits.argmax(1) == targets).sum().item() / count,
            count,
        )
        for replay in (False, True):
            score = lockstep.evaluate(model, TensorDataset(inputs, targets), batch_size=2, replay=replay)
            assert score == pytest.approx(expected)
    assert [layer.training for layer in model] == [True, True, False]
    arguments = [{"input": row} for row in inputs]
    score = lockstep.evaluate(model, arguments, lambda outputs, _: outputs.mean(), batch_size=2)
    assert score == (pytest.approx(logits.mean().item(), abs=1e-6), None, 7)
