"""Jobs on hosts that are network namespaces, with unequal numbers of ranks and no launcher's help."""

import sys

PRELUDE = """
import datetime, torch, torch.distributed as dist, lockstep
torch.set_num_threads(1)
dist.init_process_group("lockstep", timeout=datetime.timedelta(seconds=80))
"""

UNTIL_FAILURE = """
tensor = torch.zeros(1 << 18)
group = dist.new_group(timeout=datetime.timedelta(seconds=int(env["SECONDS_TO_WAIT"])))
try:
    while True:
        dist.all_reduce(tensor, group=group)
        tell(f"running{rank}")
except RuntimeError as error:
    tell(f"error{rank}", str(error))
"""


def start(jobs, placement, source, **env):
    """Starts rank i on placement[i]."""
    worker = jobs.write(PRELUDE + source)
    env |= {"MASTER_ADDR": placement[0].name, "MASTER_PORT": 29500, "WORLD_SIZE": len(placement)}
    env["TORCHELASTIC_RESTART_COUNT"] = 0
    return [
        jobs.start(sys.executable, worker, env={**env, "RANK": rank}, host=host)
        for rank, host in enumerate(placement)
    ]


def test_each_hosts_data_crosses_the_network_once(jobs, hosts):
    a, b = hosts(2, own_name_is_loopback=True)
    source = """
tensor = torch.full((8 << 20,), rank + 1.0)
dist.all_reduce(tensor)
assert (tensor == 15).all()
dist.broadcast(tensor.fill_(rank), 3)
assert (tensor == 3).all()
"""
    for rank in start(jobs, [a, b, a, a, b], source):
        rank.succeeds()
    size = 32 << 20
    assert 2 * size < a.bytes_sent() < 2.1 * size
    assert size < b.bytes_sent() < 1.1 * size


def test_a_killed_host_is_named_long_before_the_timeout(jobs, hosts):
    a, b, c = hosts(3)
    start(jobs, [a, a, b, c], UNTIL_FAILURE, SECONDS_TO_WAIT=600)
    jobs.told("running0")
    b.kill()
    for rank in (0, 1, 3):
        assert "cannot finish: rank 2 has died" in jobs.told(f"error{rank}")


def test_a_cut_link_is_named_on_both_sides_at_the_timeout(jobs, hosts):
    a, b = hosts(2)
    ranks = start(jobs, [a, a, b], UNTIL_FAILURE, SECONDS_TO_WAIT=5)
    jobs.told("running0")
    b.cut()
    for rank, absent in enumerate(["rank 2", "rank 2", "ranks 0-1"]):
        error = jobs.told(f"error{rank}")
        assert "timed out after 5 s" in error and f"{absent} gave no answer (frozen, or cut off)" in error
        ranks[rank].succeeds()


def test_a_job_on_one_host_needs_no_network(jobs, hosts, tmp_path):
    (host,) = hosts(1)
    host.shell("ip link set lo down; mount -t tmpfs -o size=1m tmpfs /dev/shm")
    source = f"""
import torch, torch.distributed as dist, lockstep
dist.init_process_group("lockstep", "file://{tmp_path}/store", rank=rank, world_size=size)
tensor = lockstep.shared_zeros(32 << 20).add_(1)
dist.all_reduce(tensor)
tell(f"total{{rank}}", tensor.mean().item())
wait_for("end")
"""
    env = {"WORLD_SIZE": 2, "TORCHELASTIC_RESTART_COUNT": 0}
    worker = jobs.write(source)
    for rank in range(2):
        jobs.start(sys.executable, worker, env={**env, "RANK": rank}, host=host)
    assert jobs.told("total0") == jobs.told("total1") == 2
    assert host.run(["ss", "--all", "--tcp", "--udp", "--no-header"]).stdout == ""
    assert host.run(["ss", "--listening", "--unix", "--no-header"]).stdout == ""
