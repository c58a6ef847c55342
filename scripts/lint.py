"""Runs clang-format, clang-tidy, ruff and mypy over the repository.

clang-tidy is the slow one, so a file that passed is remembered by its content and that of its headers, and
LibTorch's headers are precompiled.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG = ROOT / ".deps" / "lint" / "bin"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lockstep" / "lint"
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
# The system's C++ library, and not the one that comes with the linters.
COMMON = ["-std=gnu++20", "-fPIC", "-Wall", "-Wextra", "-Wno-missing-designated-field-initializers"]
COMMON += ["-Wno-missing-field-initializers", "--no-default-config", "--sysroot=/", "--gcc-toolchain=/usr"]
COMMON += [f"--target={os.uname().machine}-linux-gnu"]


def run(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def files(*patterns: str) -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [ROOT / name for name in names if name and (ROOT / name).exists()]


def flags_of(entry: dict[str, str]) -> list[str]:
    """The compiler's definitions and search paths."""
    words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
    return [word for word in words if word.startswith(("-D", "-I", "-isystem"))]


def with_headers(source: Path, flags: list[str]) -> list[Path]:
    """The source and each of the project's headers that it includes, directly or not."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    found = [source]
    for path in found:
        for name in INCLUDE.findall(path.read_text()):
            candidates = (folder / name for folder in [path.parent, *folders])
            header = next((candidate.resolve() for candidate in candidates if candidate.is_file()), None)
            if header and header not in found:
                found.append(header)
    return found


class Tidy:
    def __init__(self, build: Path) -> None:
        self.build = build
        entries = json.loads((build / "compile_commands.json").read_text())
        self.entries: dict[Path, dict[str, str]] = {Path(entry["file"]): entry for entry in entries}
        version = subprocess.check_output([CLANG / "clang-tidy", "--version"], text=True)
        self.setting = version + (ROOT / ".clang-tidy").read_text() + importlib.metadata.version("torch")

    def stamp(self, source: Path) -> Path:
        flags = flags_of(self.entries[source])
        texts = [self.setting, *COMMON, *flags, *(path.read_text() for path in with_headers(source, flags))]
        return CACHE / hashlib.sha256("\0".join(texts).replace(str(ROOT), "").encode()).hexdigest()

    def uses_torch(self, source: Path) -> bool:
        return "cmake_pch" in self.entries[source]["command"]

    @functools.cached_property
    def precompiled(self) -> Path:
        header, output = self.build / "lint.h", self.build / "lint.pch"
        header.write_text("#include <fmt/format.h>\n#include <torch/torch.h>\n")
        flags = flags_of(self.entries[ROOT / "cmake" / "pch.cpp"])
        command = [CLANG / "clang++", *COMMON, *flags, "-fpch-instantiate-templates", "-xc++-header", header]
        subprocess.run([*map(str, command), "-o", output], check=True)
        return output

    def check(self, source: Path) -> bool:
        flags = [*COMMON, *flags_of(self.entries[source])]
        if self.uses_torch(source):
            flags += ["-include-pch", str(self.precompiled)]
        stamp = self.stamp(source)
        command = [
            str(CLANG / "clang-tidy"),
            "--quiet",
            "--config-file=.clang-tidy",
            str(source),
            "--",
            *flags,
        ]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    def units(self) -> dict[Path, Path]:
        """For each source, what the build compiles it in: itself, or a bundle."""
        units = {source: source for source in self.entries}
        for bundle in self.entries:
            if bundle.is_relative_to(self.build / "bundles"):
                units |= {
                    (bundle.parent / name).resolve(): bundle for name in INCLUDE.findall(bundle.read_text())
                }
        return units

    def check_all(self, sources: list[Path]) -> bool:
        units = self.units()
        if unbuilt := [str(source.relative_to(ROOT)) for source in sources if source not in units]:
            print("clang-tidy cannot check what the build leaves out:", *unbuilt)
        CACHE.mkdir(parents=True, exist_ok=True)
        wanted = sorted({units[source] for source in sources if source in units})
        changed = [unit for unit in wanted if not self.stamp(unit).exists()]
        print(f"clang-tidy: {len(changed)} of {len(wanted)} units to check", flush=True)
        if any(map(self.uses_torch, changed)):
            _ = self.precompiled
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return all(list(pool.map(self.check, changed))) and not unbuilt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="configured with the tests")
    parser.add_argument(
        "--only", default="", help="give clang-tidy just the paths that match this expression"
    )
    args = parser.parse_args()
    sources = [source for source in files("*.cpp") if re.search(args.only, str(source.relative_to(ROOT)))]
    passed = {
        "clang-format": run(CLANG / "clang-format", "--dry-run", "--Werror", *files("*.cpp", "*.cu", "*.h")),
        "ruff check": run(sys.executable, "-m", "ruff", "check", "--quiet"),
        "ruff format": run(sys.executable, "-m", "ruff", "format", "--quiet", "--diff"),
        "mypy": run(sys.executable, "-m", "mypy", "--no-error-summary"),
        "clang-tidy": Tidy(args.build.resolve()).check_all(sources),
    }
    failed = [name for name, ok in passed.items() if not ok]
    sys.exit(f"lint failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
