"""The loader and the sampler."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lockstep import _C, data
from lockstep._backend import AnyGroup, check_for_late_group, init

Collate = Callable[[list[Any]], Any]


def _collate(dataset: Any, collate_fn: Collate, samples: list[Any]) -> Any:
    """With no samples, a batch of the usual form whose tensors have no rows."""
    if samples:
        return collate_fn(samples)
    one = collate_fn([dataset[0]])
    return pytree.tree_map_only(Tensor, lambda rows: rows[:0], dict(one) if isinstance(one, Mapping) else one)


def _as_it_is(batch: Any) -> Any:
    return batch


def _rows_of(dataset: Any, indices: list[int]) -> list[Tensor] | None:
    """A batch in one step, if the samples are rows of tensors."""
    if type(dataset) is Subset:
        return _rows_of(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is not TensorDataset or any(each.layout != torch.strided for each in dataset.tensors):
        return None
    rows = torch.tensor(indices, dtype=torch.long)
    return [each[rows].contiguous() for each in dataset.tensors]


class _Batches(torch.utils.data.Dataset[Any]):
    """Whole batches of a Python data set, by their indices and the key of their random transforms."""

    def __init__(self, dataset: Any, collate_fn: Collate) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn

    def __getitem__(self, request: tuple[list[int], int]) -> Any:
        indices, key = request
        if torch.utils.data.get_worker_info():  # so that a resumed run draws the same, on whichever worker
            torch.default_generator.manual_seed(key % 2**64)
            random.seed(key % 2**64)
            np.random.seed(key % 2**32)
        if self.collate_fn is default_collate and (rows := _rows_of(self.dataset, indices)):
            return rows
        at_once = getattr(self.dataset, "__getitems__", None)
        samples = at_once(indices) if at_once and indices else [self.dataset[index] for index in indices]
        return _collate(self.dataset, self.collate_fn, samples)


def _native_of(dataset: Any) -> _C.Dataset | None:
    if type(dataset) is data.Dataset:
        return dataset._native
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return _C.Dataset(*dataset.tensors)
    return None


class Loader:
    """This rank's batches of any data set that has a length. Every rank makes one.

    Each loop is a new epoch with a new order, in which no sample is repeated or lost. All ranks have the same
    number of batches, so a last one may be empty. `weights` draws with replacement, and `order` gives an
    epoch's samples for all ranks from a seed. A `sampler` is PyTorch's kind: it gives this rank's samples.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = True,
        sampler: Any = None,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        weights: Sequence[float] | None = None,
        order: Callable[[int], Sequence[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        worker_init_fn: Callable[[int], None] | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        group: AnyGroup = None,
    ) -> None:
        if sum(choice is not None for choice in (sampler, weights, order)) > 1:
            raise _C.InputError("pass only one of sampler, weights and order")
        if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
            raise _C.InputError("a data set must have a length and an index to be divided among ranks")
        self.dataset, self.batch_size, self.sampler = dataset, batch_size, sampler
        options = _C.SamplerOptions(batch_size, shuffle and sampler is None, drop_last, seed and seed % 2**64)
        if weights is not None:
            options.set_weights(list(weights))
        if order is not None:
            options.set_order(order)
        world, self._check_group = init(group), check_for_late_group(group)
        whole = None if collate_fn else _native_of(dataset)
        source = _C.Dataset.of_indices(len(dataset)) if whole is None else whole
        if sampler is not None:
            self._own_samples = torch.zeros(len(sampler), dtype=torch.long)
            source, world = source.reordered(self._own_samples, world.rank << 40), _C.Group.alone()
        self._native = _C.Loader(world, source, options)
        self._batches = _Batches(dataset, collate_fn or default_collate) if whole is None else None
        self._workers = num_workers
        self._load_ahead = functools.partial(
            DataLoader,
            num_workers=num_workers,
            pin_memory=pin_memory,
            worker_init_fn=worker_init_fn,
            prefetch_factor=prefetch_factor,
        )
        # Workers need the indices of the steps ahead, which must not count as consumed.
        self._source, self._ahead = source, _C.Sampler(world, len(source), options) if num_workers else None

    def __len__(self) -> int:
        return len(self._native)

    def __iter__(self) -> Iterator[Any]:
        self._check_group()
        if self.sampler is not None:
            self._own_samples.numpy()[:] = np.fromiter(self.sampler, np.int64)
        if self._batches is None:
            return iter(self._native)
        requests = ((indices.tolist(), int(key)) for indices, key in self._native)
        return self._from_workers(requests) if self._workers else map(self._batches.__getitem__, requests)

    def _from_workers(self, requests: Iterator[tuple[list[int], int]]) -> Iterator[Any]:
        assert self._ahead and self._batches
        ahead, first = self._ahead, list(itertools.islice(requests, 1))
        if not first:
            return
        ahead.seek(self._native.position())
        later = [self._source.batch(ahead.indices(step), ahead.key(step)) for step in range(ahead.steps())]
        batches = self._load_ahead(
            self._batches,
            batch_size=None,
            sampler=itertools.chain(first, ((indices.tolist(), int(key)) for indices, key in later)),
            collate_fn=_as_it_is,
            generator=torch.Generator(),  # or it would draw from the training's random stream
        )
        for _, batch in zip(itertools.chain(first, requests), batches, strict=True):
            yield batch

    @property
    def epoch(self) -> int:
        """The epoch of the next loop, from 0."""
        return self._native.epoch()

    def set_epoch(self, epoch: int) -> None:
        """Needed only to repeat or skip an epoch. Naming the coming epoch keeps a resumed place in it."""
        if epoch != self.epoch:
            self._native.set_epoch(epoch)

    @property
    def loss_weight(self) -> float:
        """The factor on the latest batch's mean loss that makes DDP's average the mean over samples."""
        return self._native.loss_weight()

    def state_dict(self) -> dict[str, int]:
        position = self._native.position()
        return {"seed": position.seed, "epoch": position.epoch, "consumed": position.consumed}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._native.seek(_C.LoaderPosition(state["seed"], state["epoch"], state["consumed"]))


class DistributedSampler(Iterable[list[int]]):
    """A Loader's batches of indices, for a DataLoader. Its `collate_fn` also takes an empty last batch.

    DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.collate_fn)
    """

    def __init__(self, dataset: Any, batch_size: int, **options: Any) -> None:
        self.collate_fn = functools.partial(_collate, dataset, options.pop("collate_fn", default_collate))
        self._indices = Loader(range(len(dataset)), batch_size, **options)
        self.set_epoch = self._indices.set_epoch

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[list[int]]:
        return (indices.tolist() for indices in self._indices)
