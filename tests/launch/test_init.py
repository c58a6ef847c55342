"""lockstep::init() and lockstep::spawn() in a C++ program, under each launcher but SLURM."""

import os
import pty
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support.jobs import eventually, is_running, reports_in

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def summary(output):
    return [(report["rank"], report["size"], report["total"]) for report in reports_in(output)]


def started(launcher, count):
    eventually(lambda: launcher.output.count("}\n") >= count or launcher.process.poll(), "the ranks")
    return [report["pid"] for report in reports_in(launcher.output)]


def by_hand(rank, size, address="127.0.0.1", port=4000):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": port}


def test_with_no_launcher_a_program_is_a_group_of_one(jobs, probe):
    assert summary(jobs.start(probe, "twice").succeeds()) == [(0, 1, 1)] * 2


@pytest.fixture(params=["lockstep run", "torchrun", "mpirun"])
def three_ranks(request, jobs, command, hosts):
    """Starts a program under a launcher, on a host of its own, since the others listen on every address."""
    name = request.param
    launcher = {
        "lockstep run": [command, "run", "--nproc-per-node", 3],
        "torchrun": [*TORCHRUN, "--nproc-per-node", 3],
        "mpirun": [*MPIRUN, "-n", 3],
    }[name]
    if not shutil.which(launcher[0]):
        pytest.skip(f"needs {name}")
    return lambda *program: jobs.start(*launcher, *program, host=hosts(1)[0])


def test_each_call_forms_a_group_under_any_launcher(three_ranks, probe):
    output = three_ranks(probe, "twice").succeeds()
    assert summary(output) == [(rank, 3, 6) for rank in (0, 0, 1, 1, 2, 2)]


def test_lockstep_train_is_a_worker_under_any_launcher(three_ranks, jobs, command):
    train = [command, "train", "toy", "--epochs=1", "--out"]
    assert three_ranks(*train, "launched").succeeds().count("train loss") == 1
    jobs.start(*train, "own", "--nproc=3").succeeds()
    own, launched = ((jobs.folder / out / "model.safetensors").read_bytes() for out in ("own", "launched"))
    assert own == launched


def test_programs_that_follow_each_other_in_one_job_do_not_read_each_others_keys(jobs, probe):
    output = jobs.run("--nproc-per-node 2", "sh", "-c", f"{probe} once && {probe} once").succeeds()
    assert summary(output) == [(rank, 2, 3) for rank in (0, 0, 1, 1)]
    assert len(output.splitlines()) == 4


def test_a_job_restarts_under_torchrun_whose_store_keeps_old_keys(jobs, probe, hosts):
    flags = ["--nproc-per-node=2", "--max-restarts=1"]
    output = jobs.start(*TORCHRUN, *flags, probe, "crash-once", host=hosts(1)[0]).succeeds()
    assert summary(output) == [(rank, 2, 3) for rank in (0, 0, 1, 1)]


def test_ranks_with_no_launcher_meet_even_if_the_masters_name_is_loopback_there(jobs, probe, hosts):
    a, b = hosts(2, own_name_is_loopback=True)
    ranks = [
        jobs.start(probe, "once", env=by_hand(i, 3, "node1"), host=node) for i, node in enumerate([a, b, a])
    ]
    reports = [report for rank in ranks for report in reports_in(rank.succeeds())]
    assert [(report["total"], report["hosts"]) for report in reports] == [(6, 2)] * 3


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ([(0, 3)], "init timed out after 3 s: ranks 1-2 did not join"),
        ([(1, 2)], "cannot reach 127.0.0.1:4000 within 3 s"),
        ([(0, 2), (1, 3)], "; rank 1 has 3 ranks"),
        ([(0, 3), (1, 2)], "rank 0 has 3 ranks"),
        ([(0, 3), (1, 3), (1, 3)], "two processes are rank 1"),
    ],
)
def test_ranks_that_cannot_form_a_job_say_why(jobs, probe, hosts, claims, message):
    (node,), mode = hosts(1), "impatient" if len(claims) == 1 else "once"
    ranks = [jobs.start(probe, mode, env=by_hand(*claim), host=node) for claim in claims]
    for rank in ranks:
        assert message in rank.fails(1)
        assert rank.output.count("\n") == 1


def test_a_rank_that_waits_for_rank_0_times_out_in_one_line_or_heeds_ctrl_c(jobs, probe):
    late = f'[ "$RANK" = 0 ] || exec {probe} impatient'
    waiting = jobs.run("--nproc-per-node 2", "sh", "-c", late)
    source = """
        if rank == 1:
            import lockstep, threading
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            lockstep.init()
    """
    assert "KeyboardInterrupt" in jobs.run("--nproc-per-node 2", jobs.write(source)).fails()
    assert waiting.fails(1).startswith("error: init timed out after 3 s: rank 0 did not join\n")


def test_a_taken_port_is_reported(jobs, probe):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output = jobs.start(probe, "once", env=by_hand(0, 2, port=taken.getsockname()[1])).fails(1)
    assert output.endswith("is already in use: name another in MASTER_PORT\n")


def test_ranks_divide_the_cores_that_they_share_unless_told(jobs, probe, hosts):
    machine, (node,) = {"HWLOC_SYNTHETIC": "core:6 pu:2", "MKL_DYNAMIC": "false"}, hosts(1)
    for env, threads in [(machine, 3), ({**machine, "OMP_NUM_THREADS": 5}, 5)]:
        ranks = [jobs.start(probe, "once", env={**by_hand(i, 2), **env}, host=node) for i in range(2)]
        outputs = [rank.succeeds() for rank in [*ranks, jobs.start(probe, "once", 2, env=env)]]
        assert [report["threads"] for report in reports_in("".join(outputs))] == [threads] * 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("target", ["launcher", "one rank"])
@pytest.mark.parametrize("how", ["run", "spawn"])
def test_all_ranks_stop_at_one_step_with_time_to_save(jobs, probe, how, target, number):
    launcher = (
        jobs.run("--nproc-per-node 3", probe, "train") if how == "run" else jobs.start(probe, "train", 3)
    )
    pids = started(launcher, 3)
    os.kill(launcher.process.pid if target == "launcher" else pids[1], number)
    assert (launcher.wait() != 0) == (target == "launcher" and number == signal.SIGTERM)
    stops = [(report["step"], report["signal"]) for report in reports_in(launcher.output) if "step" in report]
    assert stops == [(stops[0][0], number)] * 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_spawned_ranks_end_silently_with_their_parent(jobs, probe, number):
    parent = jobs.start(probe, "forever", 3, start_new_session=True)
    pids = started(parent, 3)
    family = psutil.Process(parent.process.pid).children(recursive=True)
    listening = [
        entry for process in family for entry in process.net_connections() if entry.status == "LISTEN"
    ]
    assert {entry.laddr.ip for entry in listening} == {"127.0.0.1"}
    os.killpg(parent.process.pid, number)
    assert parent.wait() == -number
    eventually(lambda: not any(map(is_running, pids)), "the ranks to end")
    assert len(parent.output.splitlines()) == 3


def test_spawned_ranks_have_the_terminal(jobs, probe):
    ours, theirs = pty.openpty()
    jobs.start(probe, "once", 1, stdout=theirs, stdin=subprocess.DEVNULL).succeeds()
    assert reports_in(os.read(ours, 1000).decode())[0]["terminal"] == 1
    os.close(ours), os.close(theirs)


def test_a_program_that_spawns_joins_a_launchers_job_or_says_why_not(jobs, probe):
    assert summary(jobs.run("--nproc-per-node 2", probe, "once", 2).succeeds()) == [(0, 2, 3), (1, 2, 3)]
    assert len(summary(jobs.run("--nproc-per-node 1", probe, "once", 3).succeeds())) == 3
    assert (
        "asked to start 4 ranks, but this process is already"
        in jobs.run("--nproc 2", probe, "once", 4).fails()
    )
