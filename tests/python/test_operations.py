"""Each function of torch.distributed, on the lockstep back end."""

import os
import signal
import threading
import time
from datetime import timedelta

import lockstep
import pytest
import torch
import torch.distributed as dist
from support.forked import noise, on_ranks
from torch.testing import assert_close

Op = dist.ReduceOp


@on_ranks(3)
def test_reductions_blocking_and_not(rank, size):
    rows = torch.tensor([[6, -3, 12], [3, 5, 10], [7, 4, 9]])
    results = {
        Op.SUM: [16, 6, 31], Op.AVG: [5, 2, 10], Op.PRODUCT: [126, -60, 1080], Op.MIN: [3, -3, 9],
        Op.MAX: [7, 5, 12], Op.BAND: [2, 4, 8], Op.BOR: [7, -3, 15], Op.BXOR: [2, -4, 15],
    }  # fmt: skip
    for op, expected in results.items():
        everywhere, at_root, part = rows[rank].clone(), rows[rank].clone(), torch.tensor([0])
        work = dist.all_reduce(everywhere, op, async_op=True)
        dist.reduce(at_root, 1, op)
        dist.reduce_scatter_tensor(part, rows[rank], op)
        assert work.get_future().wait()[0].tolist() == expected
        assert work.wait() and work.is_completed()
        assert at_root.tolist() == (expected if rank == 1 else rows[rank].tolist())
        assert part.item() == expected[rank]


@on_ranks(3)
def test_gathers_and_scatters_of_unequal_sizes(rank, size):
    expected = [noise(r, r, 2) for r in range(size)]
    parts = [torch.empty(r, 2) for r in range(size)]
    dist.all_gather(parts, expected[rank])
    assert_close(parts, expected)
    part = torch.empty(rank, 2)
    dist.reduce_scatter(part, parts)
    assert_close(part, 3 * expected[rank])

    joined = torch.empty(size, 2, dtype=torch.complex64)
    dist.all_gather_into_tensor(joined, torch.full((2,), rank * 1j))
    assert joined.imag.tolist() == [[0, 0], [1, 1], [2, 2]]
    rows = [torch.empty(()) for _ in range(size)] if rank == 2 else None
    dist.gather(torch.tensor(rank + 5.0), rows, 2)
    mine = torch.empty(())
    dist.scatter(mine, rows and rows[::-1], 2, async_op=True).wait()
    assert mine.item() == 7 - rank


@on_ranks(3)
def test_all_to_all_in_each_form(rank, size):
    def block(source, target):
        return noise(10 * source + target, source + target, 2)

    sent, expected = [block(rank, r) for r in range(size)], [block(r, rank) for r in range(size)]
    received = [torch.empty_like(part) for part in expected]
    dist.all_to_all(received, sent)
    assert_close(received, expected)
    joined, lengths = torch.empty_like(torch.cat(expected)), [rank + r for r in range(size)]
    dist.all_to_all_single(joined, torch.cat(sent), lengths, lengths)
    assert_close(joined, torch.cat(expected))
    even = torch.empty(3, dtype=torch.long)
    dist.all_to_all_single(even, torch.arange(3) + 10 * rank)
    assert even.tolist() == [rank, 10 + rank, 20 + rank]


@on_ranks(2)
def test_coalesced_and_sparse_tensors(rank, size):
    tensors = [torch.ones(2), torch.ones(3)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert torch.cat(tensors).tolist() == [2] * 5
    dense = [noise(r, 6, 2) * (noise(r + 5, 6, 1) > 0) for r in range(size)]
    sparse = dense[rank].to_sparse(1)
    dist.all_reduce(sparse)
    assert_close(sparse.to_dense(), sum(dense))


@on_ranks(3)
def test_messages(rank, size):
    inbox = torch.empty(1 << 20)
    ring = [
        dist.P2POp(dist.isend, noise(rank, 1 << 20), (rank + 1) % size),
        dist.P2POp(dist.irecv, inbox, (rank - 1) % size),
    ]
    works = dist.batch_isend_irecv(ring)
    while not all(work.is_completed() for work in works):
        time.sleep(0.001)
    assert_close(inbox, noise((rank - 1) % size, 1 << 20))
    value = torch.tensor(rank)
    if rank > 0:
        dist.send(value, 0, tag=4)
    else:
        assert sorted((dist.recv(value, tag=4), value.item()) for _ in range(2)) == [(1, 1), (2, 2)]


@on_ranks(4)
def test_objects_and_subgroups(rank, size):
    pair, _ = dist.new_subgroups(2)
    seen = [None, None]
    dist.all_gather_object(seen, {"é": rank}, pair)
    assert seen == [{"é": rank // 2 * 2}, {"é": rank // 2 * 2 + 1}]
    texts = ["x" * rank]
    dist.broadcast_object_list(texts, 3)
    assert texts == ["xxx"]
    dist.scatter_object_list(texts, list("abcd"), 0)
    gathered = [None] * size if rank == 1 else None
    dist.gather_object(texts[0], gathered, 1)
    assert gathered in (None, list("abcd"))
    (dist.recv_object_list if rank % 2 else dist.send_object_list)(texts, rank ^ 1)
    assert texts == ["aacc"[rank]]
    if rank >= 2:
        with pytest.raises(RuntimeError, match=r"rank 2 called sum of float32\[2\]; rank 3 called sum"):
            dist.all_reduce(torch.ones(rank), group=pair)


@on_ranks(2)
def test_shared_tensors(rank, size):
    tensor = lockstep.shared_zeros((1000, 100), torch.float64).add_(rank + 1)
    dist.all_reduce(tensor[500:])
    assert tensor.dtype == torch.float64 and tensor.sum() == 50_000 * (rank + 1 + 3)


@on_ranks(2)
def test_other_threads_run_during_a_wait(rank, size):
    # Rank 1 comes to the barrier only once rank 0's other thread has sent.
    if rank == 0:
        threading.Timer(0.2, dist.send, (torch.ones(1), 1)).start()
    else:
        assert dist.recv(torch.ones(1), 0) == 0
    dist.barrier()


@on_ranks(3)
def test_a_monitored_barrier_names_the_absent(rank, size):
    dist.monitored_barrier()
    with pytest.raises(RuntimeError, match="timed out after 1 s: rank 2 is absent"):
        dist.recv(torch.ones(1), 0) if rank == 2 else dist.monitored_barrier(timeout=timedelta(seconds=1))


@on_ranks(3, victim=2)
def test_a_future_fails_when_a_rank_is_killed(rank, size):
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(torch.ones(10), async_op=True)
    for wait in (work.get_future().wait, work.wait):
        with pytest.raises(RuntimeError, match="rank 2 has died"):
            wait()


@on_ranks(2)
def test_ctrl_c_ends_a_wait(rank, size):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.barrier()
    else:
        with pytest.raises(RuntimeError, match="rank 0 was interrupted in barrier"):
            dist.recv(torch.ones(1), 0)


@on_ranks(2)
def test_a_signal_handler_may_communicate(rank, size):
    total = torch.ones(1)
    signal.signal(signal.SIGINT, lambda *_: dist.all_reduce(total))
    if rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    time.sleep(rank)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.5)
    assert total.item() == 2
