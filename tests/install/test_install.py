"""An installation of this build. scripts/check-packages tries the ways that need a build of their own."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch

PROJECT = Path(__file__).parent / "project"


def test_a_moved_installation_serves_a_users_project_and_the_command(build, jobs, tmp_path):
    jobs.start("cmake", "--install", build, "--prefix", "first").succeeds()
    prefix = (tmp_path / "first").rename(tmp_path / "prefix")
    shutil.copytree(PROJECT, tmp_path / "project")
    configure = ["cmake", "-S", "project", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"]
    jobs.start(*configure, "-B", "build").succeeds()
    jobs.start("cmake", "--build", "build").succeeds()
    command = prefix / "bin/lockstep"
    assert "2 ranks\n" in jobs.start(command, "run", "--nproc-per-node=2", "build/sum").succeeds()
    jobs.start(command, "bench", "barrier").succeeds()
    for program in (tmp_path / "build/sum", prefix / "libexec/lockstep-torch"):
        assert f"{build}/lib" not in subprocess.check_output(["ldd", program], text=True)

    (tmp_path / "version.py").write_text("__version__ = '1.13.0+cpu'\n")
    refusal = jobs.start(*configure, "-B", "other", f"-DLOCKSTEP_TORCH_DIR={tmp_path}").fails()
    assert f"built for torch {torch.__version__.partition('+')[0]}," in " ".join(refusal.split())


def test_another_torch_gives_the_line_that_rebuilds(jobs, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '1.13.0+cpu'\n")
    for code in ("import lockstep", "import _lockstep_build; _lockstep_build.run_command()"):
        output = jobs.start(sys.executable, "-c", code).fails()
        assert "but torch 1.13.0 is installed" in output and "pip install --no-build-isolation" in output
