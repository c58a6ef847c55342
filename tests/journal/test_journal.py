"""What a run leaves for TensorBoard, Perfetto and `lockstep report`."""

import json
import re
import time
from html.parser import HTMLParser
from pathlib import Path

import lockstep
import pytest
import torch
from support.fashion import FASHION
from support.forked import on_ranks
from support.networks import batch, mlp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def in_tensorboard(folder, tag):
    return [
        (event.step, event.value) for event in EventAccumulator(f"{folder}/tensorboard").Reload().Scalars(tag)
    ]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_command_leaves_its_figures_a_trace_and_a_report(jobs, tmp_path):
    flags = ["mnist-mlp", "--data", FASHION, "--nproc=2", "--batch-size=500", "--out=run", "--resume"]
    jobs.start(jobs.command, "train", *flags, "--epochs=1").succeeds()
    jobs.start(jobs.command, "train", *flags, "--epochs=2", "--trace").succeeds()
    epochs = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    for tag in ("valid_loss", "valid_accuracy", "train_accuracy"):
        expected = [(60 * epoch["epoch"], pytest.approx(epoch[tag])) for epoch in epochs]
        assert in_tensorboard(tmp_path / "run", tag) == expected

    events = json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]
    ranks = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    assert list(ranks) == ["rank 0", "rank 1"]
    for process in ranks.values():
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == process]
        assert [span["name"] for span in spans].count("forward and backward") == 60
        assert {span["cat"] for span in spans} >= {"data", "compute", "communication", "checkpoint"}

    assert jobs.start(jobs.command, "report", "run").succeeds() == "run/report.html\n"
    assert re.search(r"120 steps on 2 ranks in .*, with 1 restart\.", Page(tmp_path / "run/report.html").text)


@on_ranks(2)
def test_time_is_put_down_to_the_rank_and_the_activity_that_took_it(rank, size):
    model = mlp()
    model.register_forward_hook(lambda *_: time.sleep(0.1 * rank))
    step = lockstep.TrainStep(model, lockstep.optim.SGD(model.parameters()))
    journal = lockstep.Journal("run")
    for _ in range(5):
        step(*batch(0))
        journal.step(1.0 + rank, 1 + 2 * rank)
    journal.finish()
    assert {loss for _, loss in in_tensorboard("run", "loss")} == {1.75}
    entries = map(json.loads, Path("run/journal.jsonl").read_text().splitlines()[1:])
    seconds = sum(torch.tensor(entry["seconds"]) for entry in entries)
    compute, waiting = seconds[:, 1], seconds[:, 3]
    assert compute[1] >= 0.5 and waiting[0] > 0.25 > waiting[1]


def test_steps_that_were_taken_again_count_once_and_a_users_text_stays_text(jobs, tmp_path):
    folder, name = tmp_path / "<script>&amp;", '"><img src=x onerror=alert(1)>'
    for start, value in ((0, 1.0), (2, 7.0)):
        journal = lockstep.Journal(folder, step=start)
        for _ in range(start, 4):
            journal.step(float("nan"), 1)
            journal.add(**{name: value})
        with (folder / "journal.jsonl").open("a") as file:
            file.write('{"figures": {"cut sh')
    assert in_tensorboard(folder, name) == [(1, 1), (2, 1), (3, 7), (4, 7)]
    jobs.start(jobs.command, "report", folder).succeeds()
    page = Page(folder / "report.html")
    assert folder.name in page.text and name in page.text and not page.tags & {"script", "img"}
    chart = page.text.partition("samples per second")[0]
    assert re.findall(r"(\d) at step (\d)", chart) == [("1", "1"), ("1", "2"), ("7", "3"), ("7", "4")]


def test_the_report_names_the_rank_that_others_wait_for(jobs, tmp_path):
    assert "has no journal.jsonl" in jobs.start(jobs.command, "report", ".").fails(2)
    seconds = [[1, 5, 1, 3, 0, 0], [3, 6, 1, 0, 0, 0]]
    lines = [
        {"time": 0, "step": 0, "hosts": ["a", "b"]},
        {"time": 10, "step": 9, "figures": {}, "seconds": seconds},
    ]
    (tmp_path / "journal.jsonl").write_text("\n".join(map(json.dumps, lines)))
    jobs.start(jobs.command, "report", ".").succeeds()
    assert "rank 1 on b. It was busy for 9.0 s, and rank 0 for 6.0 s" in Page(tmp_path / "report.html").text
