"""`lockstep run` on one host: what workers get, and how a job fails, restarts and ends."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from support.jobs import eventually, is_running

TWO = "--nproc-per-node 2"

JOIN = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    tell(f"total{sys.argv[1]}-{attempt}-{rank}", total.item())
"""

# A child, and a grandchild in a session of its own whose parent has gone.
FAMILY = """
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.run("setsid sleep 600 >/dev/null & echo $!", shell=True, stdout=subprocess.PIPE)
    tell(f"pids{rank}", [os.getpid(), child.pid, int(daemon.stdout)])
"""


def family(jobs):
    pids = jobs.told("pids0") + jobs.told("pids1")
    assert all(map(is_running, pids))
    return pids


def test_workers_get_the_variables_that_torchrun_gives(jobs):
    worker = jobs.write('tell(f"{sys.argv[1]}{rank}", [sys.argv[2:], dict(env)])')
    flags = "--nproc_per_node=2 --max-restarts 3 --role trainer --rdzv_id abc --log-dir logs"
    jobs.run(flags, worker, "ours", "${local_rank}").succeeds()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}", *flags.split()]
    jobs.start(*torchrun, worker, "theirs", "${local_rank}").succeeds()
    differ = {"MASTER_PORT", "OMP_NUM_THREADS", "TORCHELASTIC_ERROR_FILE"}
    for rank in range(2):
        (arguments, ours), (their_arguments, theirs) = jobs.told(f"ours{rank}"), jobs.told(f"theirs{rank}")
        assert arguments == their_arguments == [str(rank)]
        assert differ <= ours.keys()
        names = {name for name in theirs if os.environ.get(name) != theirs[name]} - differ
        names -= {"TORCHINDUCTOR_CACHE_DIR"}  # A side effect of importing parts of torch.
        assert {name: ours.get(name) for name in names} == {name: theirs[name] for name in names}


def test_two_default_pytorch_jobs_run_at_once_on_loopback_only(jobs):
    worker = jobs.write(JOIN + '    wait_for("finish")\n    dist.destroy_process_group()')
    launchers = [jobs.run(TWO, worker, name) for name in "ab"]
    assert [jobs.told(f"total{name}-0-{rank}") for name in "ab" for rank in range(2)] == [3] * 4
    processes = psutil.Process(launchers[0].process.pid).children(recursive=True)
    sockets = [entry for process in processes for entry in process.net_connections()]
    assert {entry.laddr.ip for entry in sockets if entry.status == "LISTEN"} == {"127.0.0.1"}
    jobs.tell("finish")
    assert [launcher.wait() for launcher in launchers] == [0, 0]


def test_a_pytorch_job_that_had_formed_its_group_restarts_on_the_same_port_with_no_old_keys(jobs):
    worker = jobs.write(f"""{JOIN}
    store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]))
    tell(f"seen{{attempt}}-{{rank}}", [store.add(f"starts{{rank}}", 1), store.port])
    wait_for(f"seen{{attempt}}-{{1 - rank}}")
    os._exit(rank == 1 and attempt == 0)
    """)
    assert "restart 1 of 1" in jobs.run(TWO + " --max-restarts 1", worker, "").succeeds()
    assert jobs.told("total-1-0") == 3
    assert jobs.told("seen1-0") == jobs.told("seen1-1") == [1, jobs.told("seen0-0")[1]]


def test_a_job_ends_with_its_workers_exit_code_when_its_restarts_are_spent(jobs):
    output = jobs.run("--max-restarts 2", "sh", "-c", "echo try $TORCHELASTIC_RESTART_COUNT; exit 9").fails(9)
    assert [line for line in output.splitlines() if line.startswith("try")] == ["try 0", "try 1", "try 2"]
    assert output.endswith("all 2 restarts are spent\n")


def test_the_summary_starts_with_the_rank_that_crashed_its_signal_and_its_last_lines(jobs):
    worker = jobs.write("""
        import socket
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with socket.socket(socket.AF_UNIX) as link:
            if rank == 0:
                link.bind("link"), link.listen(), tell("listening")
                assert link.accept()[0].recv(1), "my peer has gone"
            wait_for("listening"), link.connect("link")
            os.write(2, b"about to crash \\xff\\n")
            os.kill(os.getpid(), signal.SIGSEGV)
    """)
    summary = jobs.run(TWO, worker).fails(128 + signal.SIGSEGV).split("lockstep: ")[1]
    assert summary.splitlines() == [
        "rank 1 was killed by SIGSEGV. Its last lines:",
        "  | about to crash \ufffd",
        "then rank 0 exited with code 1",
    ]


def test_the_rank_that_raised_first_is_blamed_even_if_it_exits_last(jobs):
    worker = jobs.write("""
        import atexit
        if rank == 0:
            tell("pid", os.getpid()), wait_for("seen")
            raise ConnectionError("my peer has gone")
        wait_for("pid")
        def tear_down(peer=json.load(open("pid.json"))):
            while os.path.exists(f"/proc/{peer}"):
                time.sleep(0.01)
        atexit.register(tear_down)
        raise ValueError("the real cause")
    """)
    launcher = jobs.run(TWO, worker)
    launcher.says("the real cause")
    jobs.tell("seen")
    summary = launcher.fails(1).split("lockstep: ")[1]
    assert summary.startswith("rank 1 exited with code 1")
    assert summary.endswith("ValueError: the real cause\nthen rank 0 exited with code 1\n")


@pytest.mark.parametrize("victim", ["launcher", "its group", "supervisor"])
def test_nothing_survives_a_launcher_that_is_killed(jobs, victim):
    launcher = jobs.run(TWO, jobs.write(FAMILY + "    time.sleep(600)"), start_new_session=True)
    pids = family(jobs)
    (supervisor,) = psutil.Process(launcher.process.pid).children()
    targets = {
        "launcher": launcher.process.pid,
        "its group": -launcher.process.pid,
        "supervisor": supervisor.pid,
    }
    os.kill(targets[victim], signal.SIGKILL)
    eventually(lambda: not any(map(is_running, [supervisor.pid, *pids])), "all to end")
    assert launcher.wait() != 0


@pytest.mark.parametrize("code", [0, 1])
def test_nothing_survives_the_job(jobs, code):
    launcher = jobs.run(TWO, jobs.write(FAMILY + f'    wait_for("finish"), sys.exit({code})'))
    pids = family(jobs)
    jobs.tell("finish")
    assert launcher.wait() == code
    assert not any(map(is_running, pids))


SAVE_ON_SIGNAL = """
    def save(number, _):
        time.sleep(0.3)
        tell(f"saved{rank}", number)
        sys.exit(int(sys.argv[2]))
    signal.signal(int(sys.argv[1]), save)
    tell(f"ready{rank}", os.getpid())
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("number", "workers_code", "code"),
    [(signal.SIGTERM, 0, 143), (signal.SIGINT, 0, 130), (signal.SIGUSR1, 0, 0), (signal.SIGUSR1, 75, 75)],
)
def test_a_signal_reaches_every_worker_with_time_to_save_and_no_restart(jobs, number, workers_code, code):
    source = SAVE_ON_SIGNAL.replace(
        "        sys.exit", '        wait_for("saved0", "saved1")\n        sys.exit'
    )
    launcher = jobs.run(TWO + " --max-restarts 5", jobs.write(source), int(number), workers_code)
    jobs.told("ready0"), jobs.told("ready1")
    launcher.signal(number)
    assert launcher.wait() == code
    assert jobs.told("saved0") == jobs.told("saved1") == number
    assert "restart" not in launcher.output


def test_a_worker_behind_a_shell_script_also_has_time_to_save(jobs):
    launcher = jobs.run(
        "", "sh", "-c", f"{sys.executable} {jobs.write(SAVE_ON_SIGNAL)} 15 0; echo unreachable"
    )
    jobs.told("ready0")
    launcher.signal(signal.SIGTERM)
    launcher.fails(143)
    assert jobs.has("saved0")


STUBBORN = """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2):
        signal.signal(number, lambda *_: tell("ignored"))
    tell("ready")
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("flags", "env"),
    [("--shutdown-timeout 0.3", {}), ("", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 0.3})],
)
def test_a_worker_that_will_not_stop_is_killed_at_the_shutdown_timeout(jobs, flags, env):
    launcher = jobs.run(flags + " --signals-to-handle SIGUSR2,TERM", jobs.write(STUBBORN), env=env)
    jobs.told("ready")
    launcher.signal(signal.SIGUSR2)
    assert (
        launcher.fails(140) == "lockstep: rank 0 did not stop in time, and was killed\nstopped by SIGUSR2\n"
    )


def test_a_second_ctrl_c_kills_at_once(jobs):
    launcher = jobs.run("--shutdown-timeout 1000", jobs.write(STUBBORN))
    jobs.told("ready")
    eventually(lambda: launcher.signal(signal.SIGINT) or launcher.process.poll(), "the launcher to end")
    launcher.fails(130)
    assert jobs.has("ignored")


def test_ctrl_z_pauses_the_workers_and_fg_resumes_them(jobs):
    launcher = jobs.run("", jobs.write('tell("pid", os.getpid()), wait_for("finish")'))
    processes = [psutil.Process(jobs.told("pid")), psutil.Process(launcher.process.pid)]
    launcher.signal(signal.SIGTSTP)
    eventually(lambda: all(process.status() == "stopped" for process in processes), "the pause")
    jobs.tell("finish")
    launcher.signal(signal.SIGCONT)
    launcher.succeeds()


def test_a_job_under_nohup_survives_a_hangup(jobs):
    worker = jobs.write(
        'signal.signal(signal.SIGUSR1, lambda *_: tell("finish")), tell("up"), wait_for("finish")'
    )
    launcher = jobs.start("nohup", jobs.command, "run", worker)
    jobs.told("up")
    launcher.signal(signal.SIGHUP)
    launcher.signal(signal.SIGUSR1)
    launcher.succeeds()


def test_sixty_four_workers_start_and_stop_cleanly_with_few_descriptors(jobs):
    run = f"ulimit -Sn 64; exec {jobs.command} run --nproc-per-node 64 sh -c 'echo $RANK $$; exec sleep 600'"
    launcher = jobs.start("sh", "-c", run)
    eventually(lambda: launcher.output.count("\n") == 64, "all workers")
    pids = dict(map(int, line.split()) for line in launcher.output.splitlines())
    assert sorted(pids) == list(range(64))
    launcher.signal(signal.SIGTERM)
    assert launcher.fails(143).splitlines()[64:] == ["lockstep: stopped by SIGTERM"]
    assert not any(map(is_running, pids.values()))


@pytest.mark.parametrize(
    ("flags", "env", "threads", "width"),
    [("", {}, "1", 2), ("", {"OMP_NUM_THREADS": 5}, "5", 2), ("--numa-binding exclusive", {}, "1", 1)],
)
def test_the_allowed_cores_are_divided_unless_the_user_chose(jobs, flags, env, threads, width):
    topology = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    firsts = {int(path.read_text().replace("-", ",").split(",")[0]) for path in topology}
    allowed = sorted(firsts & os.sched_getaffinity(0))[:2]
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    worker = jobs.write('tell(f"seen{rank}", [env["OMP_NUM_THREADS"], *os.sched_getaffinity(0)])')
    jobs.run(
        f"{TWO} {flags}", worker, env=env, preexec_fn=lambda: os.sched_setaffinity(0, allowed)
    ).succeeds()
    seen = [jobs.told(f"seen{rank}") for rank in range(2)]
    assert [(entry[0], len(entry[1:])) for entry in seen] == [(threads, width)] * 2
    assert {cpu for entry in seen for cpu in entry[1:]} == set(allowed)
