"""Real SLURM: a controller and two nodes, on hosts that are network namespaces."""

import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.hosts import Network
from support.jobs import clean_environment, eventually, reports_in

EXAMPLE = Path(__file__).parents[2] / "examples/slurm/train.sbatch"
PATH = os.environ["PATH"] + ":/usr/sbin"

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=node3
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=30
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-2] CPUs=4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, network, folder, command):
        *nodes, self.login = network(3)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        self.env = {"SLURM_CONF": folder / "slurm.conf", "PATH": f"{Path(command).parent}:{PATH}"}
        quiet = {
            "env": clean_environment(**self.env),
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        self.login.start(
            ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files], **quiet
        )
        eventually((folder / "munge.socket").exists, "munged")
        self.login.start(["slurmctld", "-D"], **quiet)
        eventually(self.login.listening, "slurmctld")
        for node in nodes:
            node.start(["slurmd", "-D"], **quiet)
        eventually(lambda: self("sinfo", "-h", "-p", "usual", "-o", "%D %t") == "2 idle", "the nodes")

    def __call__(self, *command, cwd=None):
        return self.login.run(command, cwd, env=clean_environment(**self.env), check=True).stdout.strip()


@pytest.fixture(scope="module")
def slurm(command):
    if not all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "srun")):
        pytest.skip("needs munge, slurmctld, slurmd and slurm-client")
    # The folder's name must be short, since it holds sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Network(Path(folder)) as network:
        yield Cluster(network, Path(folder), command)


@pytest.fixture
def srun(slurm, jobs):
    return lambda flags, *command, **env: jobs.start(
        "srun", "--quiet", *flags.split(), *command, env={**slurm.env, **env}, host=slurm.login
    )


def places(output):
    keys = ("launcher", "rank", "local_rank", "hosts", "total")
    return [tuple(report[key] for key in keys) for report in reports_in(output)]


def test_init_finds_its_place_under_plain_srun(srun, probe):
    assert places(srun("-N2 -n3", probe, "once").succeeds()) == [
        ("slurm", 0, 0, 2, 6), ("slurm", 1, 1, 2, 6), ("slurm", 2, 0, 2, 6),
    ]  # fmt: skip


def test_two_steps_share_a_node(srun, probe):
    for step in [srun("-w node2 -n2", probe, "once") for _ in range(2)]:
        assert places(step.succeeds()) == [("slurm", 0, 0, 1, 3), ("slurm", 1, 1, 1, 3)]


def test_one_rank_that_a_script_exported_for_all_tasks_is_overruled(srun, probe):
    output = srun("-N2 -n2", probe, "once", RANK=0, WORLD_SIZE=2).succeeds()
    assert places(output) == [("slurm", 0, 0, 2, 3), ("slurm", 1, 0, 2, 3)]


def test_run_needs_no_rendezvous_flags_with_one_task_a_node(srun, probe):
    output = srun(
        "-N2 --ntasks-per-node=1", "lockstep", "run", "--nproc-per-node=2", probe, "once"
    ).succeeds()
    assert places(output) == [("torchrun", rank, rank % 2, 2, 10) for rank in range(4)]


def test_lockstep_train_is_a_task_on_each_node(srun, jobs):
    output = srun("-N2 -n2", "lockstep", "train", "toy", "--epochs=1", "--out=run").succeeds()
    assert output.count("train loss") == 1
    assert (jobs.folder / "run/model.safetensors").exists()


def test_run_refuses_several_launchers_on_a_node(srun):
    assert "--ntasks-per-node=1" in srun("-N1 -n2", "lockstep", "run", "true").fails()


def test_the_master_is_the_first_node_that_scontrol_names(slurm, jobs, command):
    choose = random.Random(0)
    lists = ["red,green", "gpu-a-[08-11]", "x,y[001,003-004],z", "r[1-2]n[09-10]"]
    for start in choose.sample(range(120), 4):
        lists.append(f"n[{start:0{choose.randint(1, 4)}}-{start + choose.randrange(20)},500],m")
    for nodes in lists:
        names = slurm("scontrol", "show", "hostnames", nodes).split()
        env = {f"SLURM_{name}": 0 for name in ("JOB_ID", "STEP_ID", "PROCID", "LOCALID", "NODEID")}
        env |= {"SLURM_STEP_NODELIST": nodes, "SLURM_STEP_NUM_TASKS": len(names)}
        env["SLURM_STEP_TASKS_PER_NODE"] = f"1(x{len(names)})"
        assert f"master address {names[0]}," in jobs.start(command, "info", env=env).succeeds()


@pytest.mark.parametrize("event", ["preemption", "time limit", "scancel"])
def test_the_example_saves_and_is_requeued_unless_it_was_cancelled(slurm, jobs, event):
    worker = jobs.write("""
        if os.path.exists(f"saved{rank}.json"):
            sys.exit(tell(f"resumed{rank}"))
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: (tell(f"saved{rank}"), sys.exit()))
        tell(f"ready{rank}", size)
        time.sleep(600)
    """)
    job = slurm("sbatch", "--parsable", EXAMPLE, worker, cwd=jobs.folder)
    ranks = range(jobs.told("ready0"))
    assert all(jobs.told(f"ready{rank}") for rank in ranks)
    if event == "preemption":
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true", cwd=jobs.folder)
    else:
        slurm("scancel", *(["--batch", "--signal=USR1"] if event == "time limit" else []), job)
    assert all(jobs.told(f"saved{rank}") for rank in ranks)

    def state():
        return slurm("squeue", "-h", "--states=all", "-j", job, "-o", "%T")

    eventually(lambda: state() not in ("RUNNING", "COMPLETING"), "the job to stop")
    assert state() == ("CANCELLED" if event == "scancel" else "PENDING")
    if event != "scancel":
        # SLURM holds a requeued job for a while. It may be hurried, but fails if it starts again at once.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        assert all(jobs.told(f"resumed{rank}") for rank in ranks)
        eventually(lambda: state() == "COMPLETED", "the job to complete")
