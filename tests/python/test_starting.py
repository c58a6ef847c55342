"""The ways in which a Python job starts and ends."""

import socket
import sys

import pytest

SCRIPT = """
import os, sys
import torch, torch.distributed as dist, torch.multiprocessing as mp
import lockstep

def work(rank=-1, size=-1, method=None):
    for _ in range(1 if method else 2):
        dist.init_process_group("lockstep", method, rank=rank, world_size=size)
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total, async_op=True).wait()
        if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and "crash" in sys.argv:
            os._exit(1)
        if not method:
            dist.destroy_process_group()
    os.write(1, f"total {total}\\n".encode())

if __name__ == "__main__":
    if "RANK" in os.environ:
        work()
    else:
        mp.start_processes(work, (2, sys.argv[2]), 2, start_method=sys.argv[1])
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return "script.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(("start", "scheme"), [("fork", "env"), ("fork", "file"), ("spawn", "tcp")])
def test_a_script_starts_its_own_ranks_and_exits_without_cleaning_up(jobs, script, tmp_path, start, scheme):
    port = free_port()
    method = {"env": "env://", "file": f"file://{tmp_path}/store", "tcp": f"tcp://127.0.0.1:{port}"}[scheme]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    assert jobs.start(sys.executable, script, start, method, env=env).succeeds().count("total 3") == 2


@pytest.mark.parametrize("launcher", ["torchrun", "lockstep run"])
def test_a_group_forms_again_after_a_restart_and_after_being_destroyed(jobs, command, script, launcher):
    start = (
        [command, "run"] if launcher == "lockstep run" else [sys.executable, "-m", "torch.distributed.run"]
    )
    flags = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    assert jobs.start(*start, *flags, script, "crash").succeeds().count("total 3") == 2
