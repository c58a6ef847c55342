"""`lockstep info`, and through it how a rank reads its launcher's variables."""

import json
import os
import socket
import subprocess

import pytest

SLURM = {
    "SLURM_JOB_ID": 41, "SLURM_STEP_ID": 0, "SLURM_PROCID": 7, "SLURM_LOCALID": 3, "SLURM_NODEID": 1,
    "SLURM_STEP_NUM_TASKS": 9, "SLURM_STEP_NODELIST": "gpu-a-[08-09],z",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),1",
}  # fmt: skip
MPI = {
    "OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3,
    "OMPI_COMM_WORLD_LOCAL_RANK": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 3,
}  # fmt: skip
HYDRA = {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2, "MASTER_ADDR": "first"}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "boss", "MASTER_PORT": 1234}


@pytest.fixture
def info(jobs, command):
    return lambda *flags, **env: json.loads(jobs.start(command, "info", "--json", *flags, env=env).succeeds())


@pytest.fixture
def four_gpus(build):
    return {"LD_LIBRARY_PATH": build / "tests/fake_nvml", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def test_it_agrees_with_lscpu_and_pytorch(info):
    import torch

    found = info()
    rows = subprocess.check_output(["lscpu", "--parse=CPU,CORE,SOCKET"], text=True).splitlines()
    rows = [row.split(",") for row in rows if not row.startswith("#")]
    assert [found["cpu"][key] for key in ("threads", "cores", "sockets")] == [
        len(set(column)) for column in zip(*rows, strict=True)
    ]
    assert found["cpu"]["caches"][0]["bytes"] == int(subprocess.getoutput("getconf LEVEL1_DCACHE_SIZE"))
    assert found["host"] == socket.gethostname()
    assert torch.__version__.startswith(found["versions"]["pytorch"])
    assert found["versions"]["cuda"] == torch.version.cuda
    if torch.version.cuda:
        assert found["versions"]["nccl"] == ".".join(map(str, torch.cuda.nccl.version()))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ("none", 0, 1, 0, 1, None)),
        (SLURM, ("slurm", 7, 9, 3, 4, "gpu-a-08")),
        ({**SLURM, "MASTER_ADDR": "fast-link", "WORLD_SIZE": 9}, ("slurm", 7, 9, 3, 4, "fast-link")),
        ({**SLURM, **MPI}, ("mpirun", 2, 3, 2, 3, "127.0.0.1")),
        (HYDRA, ("mpirun", 3, 4, 1, 2, "first")),
        ({**SLURM, **MPI, **TORCHRUN}, ("torchrun", 1, 2, 1, 2, "boss")),
        # A batch script, and a shell from `srun --pty`.
        ({"SLURM_JOB_ID": 41, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}, ("none", 0, 1, 0, 1, None)),
        ({**SLURM, "SLURM_PTY_PORT": 4000}, ("none", 0, 1, 0, 1, None)),
    ],
)
def test_the_innermost_launcher_wins(info, env, expected):
    job = info(**env)["job"]
    keys = ("launcher", "rank", "size", "local_rank", "local_size", "master_address")
    assert tuple(job[key] for key in keys) == expected


def test_steps_of_slurm_get_different_ports(info):
    ports = [info(**{**SLURM, "SLURM_STEP_ID": step})["job"]["master_port"] for step in (0, 0, 1)]
    assert ports[0] == ports[1] != ports[2]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"RANK": 0}, "RANK is set but WORLD_SIZE is not"),
        ({**TORCHRUN, "RANK": 2}, "RANK is '2': it must be a whole number, from 0 to 1"),
        ({**TORCHRUN, "MASTER_PORT": ""}, "MASTER_PORT is not"),
        ({**SLURM, "SLURM_STEP_NODELIST": "a[1-"}, "the node list 'a[1-' is malformed: a '[' has no ']'"),
        ({**SLURM, "SLURM_STEP_NODELIST": "a"}, "names 1 nodes, but SLURM_STEP_TASKS_PER_NODE counts"),
    ],
)
def test_senseless_variables_get_one_message(jobs, command, env, message):
    output = jobs.start(command, "info", env=env).fails(2)
    assert message in output and output.count("\n") == 1


def test_gpus_come_with_their_memory_and_links(jobs, command, info, four_gpus):
    gpus = info(**four_gpus)["gpus"]
    assert gpus[1] == {
        "name": "Model 1",
        "bytes": 80 << 30,
        "numa_node": 1,
        "links": ["NV", "X", "SYS", "SYS"],
    }
    page = jobs.start(command, "info", env=four_gpus).succeeds()
    assert "Model 3, 80 GiB, NUMA node 0" in page
    assert "3    SYS   SYS   PIX     X\n" in page


@pytest.mark.parametrize(
    ("visible", "names", "gpu"),
    [("2", ["2"], 0), ("3,GPU-a0", ["3", "0"], 1), ("1,9,2", ["1"], 0), ("", [], None)],
)
def test_local_rank_three_uses_a_gpu_that_it_can_see(info, four_gpus, visible, names, gpu):
    found = info(**SLURM, **{**four_gpus, "CUDA_VISIBLE_DEVICES": visible})
    assert [entry["name"][-1] for entry in found["gpus"]] == names
    assert found["job"]["gpu"] == gpu


def test_ranks_are_placed_beside_their_gpus(info, four_gpus):
    machine = {"HWLOC_SYNTHETIC": "package:2 [numa] l3:1 core:4 pu:2"}
    found = info("--numa-binding", "exclusive", **four_gpus, **machine)
    assert [node["cpus"] for node in found["cpu"]["numa_nodes"]] == ["0-7", "8-15"]
    assert [rank["cpus"] for rank in found["placement"]] == ["8-11", "12-15", "0-3", "4-7"]


def test_run_starts_a_worker_for_each_gpu_and_can_show_each_its_own(jobs, four_gpus):
    script = "echo $RANK:$LOCAL_RANK:$CUDA_VISIBLE_DEVICES"
    env = {**four_gpus, "CUDA_VISIBLE_DEVICES": "3,1"}
    output = jobs.run("--nproc-per-node gpu --virtual-local-rank", "sh", "-c", script, env=env).succeeds()
    assert sorted(output.split()) == ["0:0:3", "1:0:1"]


def test_it_shows_the_affinity_mask(jobs, command):
    cpu = max(os.sched_getaffinity(0))
    assert f"CPUs {cpu}" in jobs.start("taskset", "-c", cpu, command, "info").succeeds().split("Allowed")[1]
