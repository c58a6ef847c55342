"""What Lockstep was built for, and the `lockstep` command of an installed package.

This is outside the package, so that the command starts without importing torch.
"""

import os
import signal
import sys
from importlib.util import find_spec

TORCH_VERSION = "@LOCKSTEP_TORCH_VERSION@"


def _folder_of(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ImportError(f"Lockstep needs the package {package}, which {sys.executable} does not have")
    return os.path.dirname(spec.origin)


def require_same_torch() -> None:
    """LibTorch's binary interface changes with every release, and a mismatch may crash or go unseen."""
    facts: dict[str, str] = {}
    with open(os.path.join(_folder_of("torch"), "version.py")) as file:
        exec(next(line for line in file if line.startswith("__version__")), facts)
    if (installed := facts["__version__"].partition("+")[0]) != TORCH_VERSION:
        raise ImportError(
            f"Lockstep was built for torch {TORCH_VERSION}, but torch {installed} is installed. To rebuild, "
            "run this with Lockstep's checkout, sdist or git URL:\n"
            "  pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps SOURCE"
        )


def run_command() -> None:
    try:
        require_same_torch()
    except ImportError as error:
        sys.exit(f"lockstep: {error}")
    # Scripts run on this Python, as they would under its torchrun.
    os.environ.setdefault("PYTHON_EXEC", sys.executable)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(os.path.join(_folder_of("lockstep"), "bin", "lockstep"), sys.argv)
