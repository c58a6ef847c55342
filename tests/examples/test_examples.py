import re
from pathlib import Path

import pytest

OUTPUTS = {
    "01_hello": [f"hello from rank {rank}" for rank in range(4)],
    "02_ping_pong": [f"rank {count % 2} got {count}" for count in range(1, 7)],
    "03_nonblocking": ["after recv: 1", "after irecv: pending", "after wait: 2"],
    "05_butterfly": [f"length {n}: total {15 * sum(range(n))}" for n in (0, 3, 5, 100_003)],
    "06_ring": [f"length {n}: total {10 * n}" for n in (1, 7, 100_003)],
    "07_average_gradients": ["y = 3.00x + 2.00"] * 2,
    "08_ddp": ["y = 3.00x"] * 2,
    "09_data_parallel": ["y = 3.00x + 2.00"],
    "10_fully_sharded": ["loss 0.0, with 4160 of 16640 weights here"],
    "11_model_parallel": ["4 of 4 right"] * 2,
    "12_pipeline": ["stages of 4 and 2 parts, loss 0.0"],
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_example_that_starts_its_own_ranks(build, jobs, name):
    assert jobs.start(build / "examples" / name).succeeds().splitlines() == OUTPUTS[name]


def test_the_example_that_takes_its_ranks_from_a_launcher(build, jobs):
    program = build / "examples" / "04_all_reduce"
    lines = jobs.run("--nproc-per-node 4", program).succeeds().splitlines()
    assert sorted(lines) == [f"rank {rank} has the sum 10" for rank in range(4)]
    assert jobs.start(program).succeeds() == "rank 0 has the sum 1\n"


def test_five_changed_lines_give_the_losses_of_pytorchs_tutorial(jobs):
    scripts = [
        Path(__file__).parents[2] / f"examples/python/with_{name}.py" for name in ("pytorch", "lockstep")
    ]
    runs = [jobs.run("--nproc-per-node 2", script) for script in scripts]
    theirs, ours = ([float(loss) for loss in re.findall(r"loss (\S+)", run.succeeds())] for run in runs)
    assert len(ours) == 3 and ours == pytest.approx(theirs, rel=1e-3)
    before, after = (script.read_text().splitlines()[1:] for script in scripts)
    assert len(set(after) - set(before)) == 5
