import os
import signal
from pathlib import Path

import pytest
from support.hosts import hosts  # noqa: F401
from support.jobs import jobs, probe  # noqa: F401

ROOT = Path(__file__).parent.parent

# A shell's background job ignores SIGINT, and so would every process that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def build():
    """The build folder."""
    return Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build"))


@pytest.fixture(scope="session")
def command(build):
    """The `lockstep` command."""
    return str(build / "bin" / "lockstep")
