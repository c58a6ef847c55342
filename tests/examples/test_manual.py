"""The manual's Python runs, and its links lead somewhere. Its C++ is compiled in tests/train."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def test_the_python_page_is_one_program_that_learns_and_resumes(jobs, tmp_path):
    (tmp_path / "train.py").write_text(blocks(ROOT / "docs/python.md", "python"))
    for _ in range(2):
        accuracies = re.findall(r"accuracy (\S+)", jobs.run("--nproc-per-node 2", "train.py").succeeds())
        assert float(accuracies[-1]) > 0.8
    assert (tmp_path / "run/journal.jsonl").read_text().count('"hosts"') == 2


def test_the_back_end_needs_only_the_lines_of_its_page(jobs):
    source = blocks(ROOT / "docs/communication.md", "python") + "\ndist.barrier()\nprint(dist.get_backend())"
    assert jobs.run("--nproc-per-node 2", jobs.write(source)).succeeds().count("lockstep\n") == 2


@pytest.mark.parametrize("page", ["README.md", "docs/from-pytorch.md"])
def test_the_changed_lines_are_those_of_the_examples(page):
    before, after = (
        (ROOT / f"examples/python/with_{name}.py").read_text() for name in ("pytorch", "lockstep")
    )
    lines = blocks(ROOT / page, "diff").splitlines()
    assert sum(line.startswith("+") for line in lines) == 5
    for line in lines:
        assert (line[1:] in before, line[1:] in after) == (line[0] != "+", line[0] != "-"), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_has_its_file_and_heading(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
