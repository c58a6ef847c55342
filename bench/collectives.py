"""Times Lockstep's collectives beside a peer's, in turns, and prints the medians and the median ratio.

mpi   Lockstep against Open MPI, both from C++
gloo  the lockstep back end against Gloo, both from Python
"""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
OPERATIONS = ["barrier", "broadcast", "reduce", "all-reduce", "gather", "scatter", "all-gather"]
OPERATIONS += ["reduce-scatter", "all-to-all", "send-recv"]


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def beside_mpi(args: argparse.Namespace, operation: str) -> str:
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", args.nproc]
    program = [args.build / "bench/mpi_collectives", "shared" if args.shared else "private", args.rounds]
    return output_of(*mpirun, *program, operation, *([0] if operation == "barrier" else args.bytes))


def from_python(args: argparse.Namespace, backend: str, hosts: list[Any]) -> str:
    launch = [args.build / "bin/lockstep", "run", "--nproc-per-node", args.nproc]
    worker = ["--no-python", sys.executable, BENCH / "torch_collectives.py", backend, *args.operations]
    worker += ["--bytes", *args.bytes]
    if not hosts:
        return output_of(*launch, *worker)
    launch += ["--nnodes", len(hosts), "--master-addr", hosts[0].address, "--node-rank"]
    jobs = [
        host.start([*launch, i, *worker], stdout=subprocess.PIPE, text=True) for i, host in enumerate(hosts)
    ]
    output = "".join(job.communicate()[0] for job in jobs)
    if any(job.returncode for job in jobs):
        sys.exit(f"the {backend} job failed")
    return output


def report(output: str, peer: str) -> None:
    times: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in (json.loads(line) for line in output.splitlines() if line.startswith("{")):
        times[row["operation"], row["bytes"]][row["backend"]].append(row["us"])
    for (operation, size), sides in times.items():
        ours, theirs = sides["lockstep"], sides[peer]
        ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
        medians = f"{statistics.median(ours):>12.2f} {statistics.median(theirs):>12.2f}"
        print(f"{operation:<15} {size:>10} {medians} {ratio:>7.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", choices=["mpi", "gloo"])
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument(
        "--bytes", type=int, nargs="+", default=[4, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
    )
    parser.add_argument("--nproc", type=int, default=2, help="ranks on each host")
    parser.add_argument(
        "--hosts", type=int, default=1, help="network namespaces as hosts; needs root, and gloo"
    )
    parser.add_argument("--shared", action="store_true", help="tensors from shared_zeros; needs mpi")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build")
    args = parser.parse_args()
    if (args.hosts > 1 and args.peer != "gloo") or (args.shared and args.peer != "mpi"):
        parser.error("--hosts goes with gloo, and --shared with mpi")

    print(f"{'operation':<15} {'bytes':>10} {'lockstep us':>12} {args.peer + ' us':>12} {'ratio':>7}")
    if args.peer == "mpi":
        for operation in args.operations:
            report(beside_mpi(args, operation), "mpi")
        return
    with ExitStack() as stack:
        hosts = []
        if args.hosts > 1:
            sys.path.append(str(BENCH.parent / "tests" / "support"))
            network = importlib.import_module("hosts").Network
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            hosts = stack.enter_context(network(folder))(args.hosts)
        report("".join(from_python(args, side, hosts) for side in ["lockstep", "gloo"] * args.rounds), "gloo")


if __name__ == "__main__":
    main()
