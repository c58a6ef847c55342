"""The command line of `lockstep run`, and its choice of program."""

import os
import socket
import subprocess
import sys
import venv

import pytest

SIZE = ["sh", "-c", "[ $RANK != 0 ] || echo $WORLD_SIZE"]


def test_every_flag_of_the_installed_torchrun_is_known_in_every_spelling(jobs):
    from torch.distributed.run import get_args_parser

    spellings = [(name, action) for action in get_args_parser()._actions for name in action.option_strings]
    assert len(spellings) > 40
    for name, action in spellings:
        # A known flag that takes a value misses it, and one that takes none misses only the program.
        output = jobs.run(name).wait() and jobs.launchers[-1].output
        expected = "name a program" if action.nargs == 0 else f"{name} needs a value"
        assert action.dest == "help" or expected in output


def test_the_programs_arguments_are_left_alone(jobs):
    arguments = ["--log", "a b", "--mo", "$HOME", "-m", "--help", "--", "", "--nproc-per-node=9", "é"]
    jobs.run("", jobs.write('tell("arguments", sys.argv[1:])'), *arguments).succeeds()
    assert jobs.told("arguments") == arguments


@pytest.mark.parametrize(
    ("flags", "env", "size"),
    [
        ("", {}, 1),
        ("--nproc=3 --nnode 1", {}, 3),
        ("", {"PET_NPROC_PER_NODE": 3}, 3),
        ("--nproc_per_node 2", {"PET_NPROC_PER_NODE": 3}, 2),
        ("--nnodes 1:4 --rdzv-endpoint ignored", {"PET_STANDALONE": 1}, 1),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --start-method spawn --monitor-interval 5", {}, 1),
    ],
)
def test_flags_may_be_abbreviated_or_come_from_variables(jobs, flags, env, size):
    assert jobs.run(flags, *SIZE, env=env).succeeds() == f"{size}\n"


@pytest.mark.parametrize("word", ["cpu", "auto"])
def test_a_worker_for_each_cpu_counts_only_those_allowed(jobs, word):
    one = [min(os.sched_getaffinity(0))]
    options = {"env": {"CUDA_VISIBLE_DEVICES": ""}, "preexec_fn": lambda: os.sched_setaffinity(0, one)}
    assert jobs.run(f"--nproc-per-node {word}", *SIZE, **options).succeeds() == "1\n"


def test_scripts_modules_and_executables_each_run_in_their_way(jobs):
    source = "import sys; print(sys.executable)"
    files = {
        "a.py": source,
        "bare": source,
        "tool": "#!/usr/bin/python0\n" + source,
        "app/__main__.py": source,
    }
    (jobs.folder / "app").mkdir()
    for name, text in {**files, "a.sh": "#!/bin/sh\necho shell"}.items():
        (jobs.folder / name).write_text(text)
        (jobs.folder / name).chmod(0o755)
    for program in ["a.py", "bare", "tool", "app", "-m a", "--run-path a.py"]:
        assert jobs.run(program).succeeds() == sys.executable + "\n"
    for program in ["a.sh", "./a.sh", "--no-python a.sh", "--no_python echo shell"]:
        assert jobs.run(program).succeeds() == "shell\n"


def test_a_script_runs_under_the_active_environment(jobs):
    venv.create(jobs.folder / "env", symlinks=True)
    env = {"PYTHON_EXEC": "", "PATH": f"{jobs.folder}/env/bin:{os.environ['PATH']}"}
    assert jobs.run("", jobs.write("print(sys.prefix)"), env=env).succeeds() == f"{jobs.folder}/env\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.py", "cannot run 'missing.py': there is no such file"),
        ("--no-python missing", "cannot run 'missing'"),
        ("--no-python worker.py", "'worker.py': it is not executable"),
        (".", "it is a folder"),
        ("-m --no-python a", "cannot go with --no-python"),
        ("--epochs 3 true", "--epochs is not one of the flags"),
        ("--master 1 true", "--master is not one of the flags"),
        ("--rdzv-id --nnodes 1 true", "--rdzv-id needs a value"),
        ("--nproc-per-node 0 true", "--nproc-per-node is '0'"),
        ("--nproc-per-node 5000 true", "from 1 to 4096"),
        ("--nproc-per-node gpu true", "no GPU is visible"),
        ("--virtual-local-rank true", "needs a GPU for each"),
        ("--nnodes 3:2 true", "MAX in --nnodes is '2'"),
        ("--nnodes 1:2:3 true", "N or MIN:MAX"),
        ("--nnodes 1:2 true", "needs --rdzv-backend c10d"),
        ("--nnodes 2 --standalone true", "--standalone is for one host"),
        ("--nnodes 2 --node-rank 2 true", "--node-rank is '2'"),
        ("--nnodes 2 --master-port 0 true", "port 0 is for one host"),
        ("--master-port 70000 true", "--master-port is '70000'"),
        ("--rdzv-endpoint tcp://a:1 true", "HOST or HOST:PORT"),
        ("--rdzv-endpoint a:b true", "the port in --rdzv-endpoint"),
        ("--rdzv-backend etcd-v2 true", "--rdzv-backend etcd-v2 is not supported"),
        ("--rdzv-conf store_type=file true", "store_type=file is not supported"),
        ("--rdzv-conf timeout true", "KEY=VALUE"),
        ("--rdzv-conf is_host=maybe true", "true or false"),
        ("--max-restarts=-1 true", "--max-restarts is '-1'"),
        ("--shutdown-timeout nan true", "number of seconds"),
        ("--signals-to-handle SIGKILL true", "'SIGKILL' is not a signal that"),
        ("--numa-binding near true", "--numa-binding is 'near'"),
        ("--tee 4 true", "--tee is '4'"),
        ("--local-ranks-filter a true", "--local-ranks-filter is 'a'"),
        ("--log-dir worker.py true", "cannot write logs in"),
        ("--logs-specs mine true", "--logs-specs is not supported"),
        ("--event-log-handler console true", "--event-log-handler is not supported"),
        ("--duplicate_stdout_filters loss true", "--duplicate-stdout-filters is not supported"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(jobs, line, message):
    jobs.write("")
    output = jobs.run(line, env={"CUDA_VISIBLE_DEVICES": ""}).fails(2)
    assert output.startswith("lockstep: ") and output.count("\n") == 1
    assert message in output


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("#!/bin/sh\r\n", "Windows line ends"),
        ("\ufeff#!/bin/sh\n", "its first bytes are not #!"),
        ("#! /bin/missing -e\n", "its interpreter '/bin/missing' is missing"),
    ],
)
def test_a_shell_script_that_cannot_start_gets_one_line(jobs, start, message):
    (jobs.folder / "a.sh").write_bytes(start.encode() + b"true")
    (jobs.folder / "a.sh").chmod(0o755)
    (line,) = jobs.run("--nproc-per-node 2 a.sh").fails(2).splitlines()
    assert message in line


def test_a_given_port_is_used_and_a_taken_one_is_reported(jobs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in jobs.run(f"--master-port {port} true").fails(
            2
        )
    assert jobs.run(f"--master-port {port} printenv MASTER_PORT").succeeds() == f"{port}\n"


def test_the_command_lists_its_subcommands_and_does_not_link_libtorch(jobs, command):
    assert all(f"\n  {name} " in jobs.start(command, "--help").succeeds() for name in ["run", "info"])
    assert jobs.start(command, "--version").succeeds().startswith("lockstep 0.")
    assert "'fly' is not a command" in jobs.start(command, "fly").fails(2)
    assert "libtorch" not in subprocess.check_output(["ldd", command], text=True)
