"""How `lockstep run` carries its workers' output."""

import os
import pty
import random
import select
import signal
import subprocess

import pytest
from support.jobs import PATIENCE

TWO = "--nproc-per-node 2"
SPEAK = ["sh", "-c", "echo out$RANK; echo err$RANK >&2"]


def logs(folder):
    return {str(path.relative_to(path.parents[2])): path.read_text() for path in folder.rglob("std*.log")}


def test_lines_of_different_ranks_never_mix_however_they_are_cut(jobs):
    worker = jobs.write("""
        import random
        lengths, cuts = random.Random(rank), random.Random(rank + 10)
        text = b"".join(b"%d" % rank * int(10 ** lengths.uniform(0, 5.5)) + b"\\n" for _ in range(150))
        text, fd = text + b"%d" % rank, 1 + rank % 2
        tell(f"ready{rank}"), wait_for(*(f"ready{other}" for other in range(size)))
        while text:
            text = text[os.write(fd, text[: cuts.randrange(1, 20000)]) :]
    """)
    lines = jobs.run("--nproc-per-node 4", worker).succeeds().splitlines()
    assert len(lines) == 4 * 151
    for rank in range(4):
        lengths = random.Random(rank)
        expected = [str(rank) * int(10 ** lengths.uniform(0, 5.5)) for _ in range(150)] + [str(rank)]
        assert [line for line in lines if line[0] == str(rank)] == expected


def test_output_and_errors_stay_apart(jobs):
    launcher = jobs.run(TWO, *SPEAK, stdout=subprocess.PIPE)
    assert sorted(launcher.process.communicate()[0].split()) == [b"out0", b"out1"]
    assert sorted(launcher.succeeds().split()) == ["err0", "err1"]


@pytest.mark.parametrize(
    ("flags", "shown", "files"),
    [
        ("-r 3", [], ["0/stdout", "0/stderr", "1/stdout", "1/stderr"]),
        ("--redirects 0:1,1:2", ["err0", "out1"], ["0/stdout", "1/stderr"]),
        ("--tee 1", ["[default0]:out0", "[default1]:out1", "err0", "err1"], ["0/stdout", "1/stdout"]),
        ("-t 2 --role a --local_ranks_filter 1", ["[a1]:err1", "out1"], ["0/stderr", "1/stderr"]),
    ],
)
def test_streams_go_to_torchruns_files_and_prefixes(jobs, flags, shown, files):
    output = jobs.run(f"{TWO} --log-dir logs/new --rdzv-id ../job {flags}", *SPEAK).succeeds()
    assert sorted(output.split()) == shown
    (folder,) = (jobs.folder / "logs/new").iterdir()
    assert folder.name.startswith(".._job_")
    assert logs(folder) == {f"attempt_0/{name}.log": f"{name[-3:]}{name[0]}\n" for name in files}


def test_each_attempt_and_each_run_keeps_its_own_logs(jobs):
    for _ in range(2):
        script = "echo $TORCHELASTIC_RESTART_COUNT; exit 1"
        assert "  | 1\n" in jobs.run("--log-dir logs -r 1 --max-restarts 1", "sh", "-c", script).fails()
    expected = {"attempt_0/0/stdout.log": "0\n", "attempt_1/0/stdout.log": "1\n"}
    assert [logs(folder) for folder in (jobs.folder / "logs").iterdir()] == [expected, expected]


def test_logs_with_no_folder_go_to_a_temporary_one_that_is_named(jobs):
    env = {"TMPDIR": jobs.folder, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name}/${rank}> "}
    lines = jobs.run("--tee 1", "echo", "hello", env=env).succeeds().splitlines()
    (folder,) = jobs.folder.glob("none_*")
    assert lines == [f"lockstep: the workers' logs are in {folder}", "<default/0> hello"]
    flagged = jobs.run("--tee 1 --log-line-prefix-template=${rank}:", "echo", "hello", env=env).succeeds()
    assert flagged.splitlines()[-1] == "0:hello"


def test_output_that_a_full_disk_refuses_is_shown_instead(jobs, hosts):
    (node,) = hosts(1)
    node.shell(f"mkdir {jobs.folder}/logs; mount -t tmpfs -o size=4k none {jobs.folder}/logs")
    output = jobs.run("--log-dir logs -r 1", "seq", 100000, host=node).succeeds()
    assert "No space left on device" in output
    assert output.endswith("99999\n100000\n")


def test_on_a_terminal_workers_see_one_and_a_prompt_shows_before_its_line_ends(jobs):
    ours, theirs = pty.openpty()
    worker = jobs.write('os.write(1, f"terminal: {os.isatty(1)}? ".encode()), tell("answer", input())')
    launcher = jobs.run("", worker, stdin=theirs, stdout=theirs, stderr=theirs)
    assert select.select([ours], [], [], PATIENCE)[0]
    assert os.read(ours, 100) == b"terminal: True? "
    os.write(ours, b"yes\n")
    assert jobs.told("answer") == "yes"
    launcher.succeeds()
    os.close(ours), os.close(theirs)


def test_a_reader_that_stalls_does_not_delay_a_signal(jobs):
    worker = jobs.write('os.write(1, b"line\\n" * 400_000), tell("written"), time.sleep(600)')
    launcher = jobs.run("", worker, stdout=subprocess.PIPE)
    jobs.told("written")
    launcher.signal(signal.SIGTERM)
    launcher.fails(143)
    launcher.process.stdout.close()


def test_a_slow_reader_gets_everything(jobs):
    launcher = jobs.run("", "seq", 3_000_000, stdout=subprocess.PIPE)
    assert launcher.process.communicate()[0] == subprocess.check_output(["seq", "3000000"])


def test_a_reader_that_leaves_ends_the_job(jobs):
    launcher = jobs.run(TWO, "yes", stdout=subprocess.PIPE)
    assert launcher.process.stdout.readline() == b"y\n"
    launcher.process.stdout.close()
    launcher.fails(128 + signal.SIGPIPE)
