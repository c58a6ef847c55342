"""Launchers under test, with small Python workers that report through files."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

PATIENCE = 90

PRELUDE = """\
import json, os, signal, subprocess, sys, time
env = os.environ
rank, size, attempt = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))

def tell(name, value=True):
    with open(f"{name}.{os.getpid()}", "w") as file:
        json.dump(value, file)
    os.rename(file.name, f"{name}.json")

def wait_for(*names):
    while not all(os.path.exists(f"{name}.json") for name in names):
        time.sleep(0.005)

"""


def eventually(condition, what):
    """The first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def clean_environment(**variables):
    """This process's variables, less those of any launcher that the tests themselves run under."""
    foreign = ("PET_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "MASTER_", "RANK", "OMP_", "GLOO_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return {**kept, "PYTHON_EXEC": sys.executable, **{name: str(value) for name, value in variables.items()}}


class Launcher:
    """A running command, whose output and errors go to one file."""

    def __init__(self, command, log, env, host, options):
        self.log = log
        with log.open("w") as file:
            options = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL, **options}
            start = host.start if host else subprocess.Popen
            self.process = start(list(map(str, command)), cwd=log.parent, env=env, **options)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self):
        return self.process.wait(PATIENCE)

    def succeeds(self):
        """Its output, once it has exited with 0."""
        assert self.wait() == 0, self.output
        return self.output

    def fails(self, code=None):
        """Its output, once it has exited with an error."""
        assert self.wait() != 0 and code in (None, self.wait()), self.output
        return self.output

    def says(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, repr(text))
        assert text in self.output

    def signal(self, number):
        self.process.send_signal(number)


class Jobs:
    """Starts commands in one folder, and ends them with the test."""

    def __init__(self, command, folder):
        self.command, self.folder, self.launchers = command, folder, []

    def write(self, source, name="worker.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source))
        return name

    def start(self, *command, env=None, host=None, **options):
        log = self.folder / f"launcher{len(self.launchers)}.log"
        self.launchers.append(Launcher(command, log, clean_environment(**env or {}), host, options))
        return self.launchers[-1]

    def run(self, flags, *command, **options):
        """Starts `lockstep run`."""
        return self.start(self.command, "run", *flags.split(), *command, **options)

    def has(self, name):
        return (self.folder / f"{name}.json").exists()

    def told(self, name):
        """What a worker passes to tell(name), once it has."""
        eventually(lambda: self.has(name), f"the report '{name}'")
        return json.loads((self.folder / f"{name}.json").read_text())

    def tell(self, name):
        """Releases the workers in wait_for(name)."""
        (self.folder / f"{name}.json").write_text("true")


@pytest.fixture
def jobs(command, tmp_path):
    jobs = Jobs(command, tmp_path)
    yield jobs
    for launcher in jobs.launchers:
        launcher.process.kill()
        launcher.process.wait()
        print(f"--- {launcher.log.name}\n{launcher.output[-3000:]}")


@pytest.fixture(scope="session")
def probe(build):
    """The C++ worker in tests/launch/probe.cpp."""
    return str(build / "tests" / "launch_probe")


def reports_in(output):
    """The probe's reports, by rank."""
    reports = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return sorted(reports, key=lambda report: report["rank"])
