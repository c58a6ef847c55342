"""Jobs on several hosts, which are network namespaces."""

import signal
import sys

import pytest
from support.jobs import eventually, is_running

# The timeouts leave room for a loaded machine, where a late heartbeat would look like a lost host.
TIMING = "keep_alive_interval=1,keep_alive_max_attempt=3"
ELASTIC = "--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint node1 --rdzv-id job --rdzv-conf " + TIMING
STATIC = "--nnodes 2 --master-addr node1 --rdzv-conf " + TIMING

REPORT = """
    tell(f"attempt{attempt}-rank{rank}", {"pid": os.getpid(), **env})
    wait_for("finish")
"""

# Real training, in miniature: it keeps communicating, so that a lost host fails or blocks its peers.
ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    while True:
        total = torch.tensor([rank + 1, os.path.exists("finish.json")])
        dist.all_reduce(total)
        tell(f"attempt{attempt}-rank{rank}", {"pid": os.getpid(), "total": total[0].item()})
        if total[1] > 0:
            break
        time.sleep(0.05)
    dist.destroy_process_group()
"""


def reports(jobs, attempt, size):
    return [jobs.told(f"attempt{attempt}-rank{rank}") for rank in range(size)]


def start_three(jobs, hosts, source, flags=ELASTIC):
    nodes, worker = hosts(3), jobs.write(source)
    launchers = [jobs.run(flags, worker, host=node) for node in nodes]
    reports(jobs, 0, 3)
    return nodes, launchers


def finish(jobs, launchers):
    jobs.tell("finish")
    return [launcher.succeeds() for launcher in launchers]


def test_a_pytorch_job_goes_on_after_a_host_is_killed(jobs, hosts):
    nodes, launchers = start_three(jobs, hosts, ALL_REDUCE)
    assert jobs.told("attempt0-rank0")["total"] == 6
    nodes[1].kill()
    assert [report["total"] for report in reports(jobs, 1, 2)] == [3, 3]
    for output in finish(jobs, [launchers[0], launchers[2]]):
        assert "host node2 was lost" in output


def test_a_pytorch_job_goes_on_after_a_host_is_cut_off_which_ends_its_own_workers(jobs, hosts):
    nodes, launchers = start_three(jobs, hosts, ALL_REDUCE)
    nodes[2].cut()
    assert [report["total"] for report in reports(jobs, 1, 2)] == [3, 3]
    assert "lost the job's store at node1:29400: no answer for 3 s" in launchers[2].fails(1)
    assert nodes[2].processes() == []
    finish(jobs, launchers[:2])


def test_a_job_grows_when_a_host_joins_and_all_share_one_restart_count(jobs, hosts):
    nodes, worker = hosts(4), jobs.write(REPORT)
    flags = ELASTIC + ",last_call_timeout=0.2"
    launchers = [jobs.run(flags, worker, host=node) for node in nodes[:2]]
    first = reports(jobs, 0, 2)
    launchers.append(jobs.run(flags + " --nproc-per-node 2", worker, host=nodes[2]))
    second = reports(jobs, 1, 4)
    assert [(seen["WORLD_SIZE"], seen["GROUP_RANK"], seen["LOCAL_RANK"]) for seen in second] == [
        ("4", "0", "0"), ("4", "1", "0"), ("4", "2", "0"), ("4", "2", "1"),
    ]  # fmt: skip
    assert not any(is_running(seen["pid"]) for seen in first)

    # A host beyond MAX stands by, and takes the place of one that leaves.
    launchers.append(jobs.run(flags, worker, host=nodes[3]))
    eventually(lambda: nodes[3].bytes_sent() > 5000, "the fourth host's heartbeats")
    launchers[2].signal(signal.SIGTERM)
    assert "stopped by SIGTERM" in launchers.pop(2).fails(143)
    assert {seen["WORLD_SIZE"] for seen in reports(jobs, 2, 3)} == {"3"}
    assert "host node3 left on SIGTERM" in finish(jobs, launchers)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "that leaves 1, and the job needs at least 2 hosts"),
        (
            ",join_timeout=3 --max-restarts 1",
            "needs at least 2 hosts and has 1 (node1): no more came within 3 s",
        ),
    ],
)
def test_a_job_ends_with_the_reason_below_its_minimum(jobs, hosts, flags, message):
    nodes, launchers = start_three(jobs, hosts, REPORT, ELASTIC + flags)
    for node in nodes[1:]:
        node.cut()
        node.kill()
    assert message in launchers[0].fails(1)
    assert nodes[0].processes() == []


def test_hosts_end_when_the_host_of_the_store_dies(jobs, hosts):
    nodes, launchers = start_three(jobs, hosts, REPORT)
    nodes[0].kill()
    for node, launcher in zip(nodes[1:], launchers[1:], strict=True):
        assert launcher.fails(1).startswith("lockstep: lost the job's store at node1:29400")
        assert launcher.output.count("\n") == 1
        assert node.processes() == []


def test_failures_on_different_hosts_spend_one_budget_and_see_no_old_keys(jobs, hosts):
    worker = jobs.write("""
        from torch.distributed import TCPStore
        store = TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]))
        tell(f"attempt{attempt}-rank{rank}", store.add(f"starts{rank}", 1))
        wait_for(f"attempt{attempt}-rank0", f"attempt{attempt}-rank1")
        if rank == attempt:
            sys.exit(7)
        time.sleep(600)
    """)
    flags = STATIC + " --max-restarts 1 --node-rank "
    launchers = [jobs.run(flags + str(i), worker, host=node) for i, node in enumerate(hosts(2))]
    for launcher in launchers:
        assert launcher.fails(7).splitlines() == [
            "lockstep: rank 0 on node1 exited with code 7",
            "starting the workers again (restart 1 of 1)",
            "lockstep: rank 1 on node2 exited with code 7",
            "all 1 restarts are spent",
        ]
    assert reports(jobs, 0, 2) + reports(jobs, 1, 2) == [1, 1, 1, 1]


def test_the_store_outlives_its_own_hosts_workers_and_listens_only_where_it_was_told(jobs, hosts):
    worker = jobs.write("""
        tell(f"pid{rank}", os.getpid())
        if rank == 1:
            from torch.distributed import TCPStore
            wait_for("finish")
            tell("count", TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"])).add("late", 5))
    """)
    nodes = hosts(2)
    second = jobs.run(STATIC + " --node-rank 1 --master-port 4000", worker, host=nodes[1])
    first = jobs.run(STATIC + " --master-port 4000", worker, host=nodes[0])
    eventually(lambda: not is_running(jobs.told("pid0")), "rank 0 to finish")
    assert [node.listening() for node in nodes] == [["10.77.0.1:4000"], []]
    assert finish(jobs, [first, second]) == ["", ""]
    assert jobs.told("count") == 5


@pytest.mark.parametrize("trouble", ["loopback", "unknown"])
def test_peers_get_the_address_that_reached_the_store_whatever_a_name_resolves_to(jobs, hosts, trouble):
    nodes = hosts(2, own_name_is_loopback=trouble == "loopback")
    if trouble == "unknown":
        for node in nodes:
            node.shell(f"hostname not-in-any-table-{node.name}")
    worker = jobs.write('\n    tell(f"master{rank}", env["MASTER_ADDR"])' + ALL_REDUCE)
    launchers = [jobs.run(f"{STATIC} --node-rank {i}", worker, host=node) for i, node in enumerate(nodes)]
    finish(jobs, launchers)
    assert [report["total"] for report in reports(jobs, 0, 2)] == [3, 3]
    assert jobs.told("master0") == jobs.told("master1") == "10.77.0.1"


@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 0), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("target", [0, 1])
def test_a_signal_to_one_launcher_reaches_the_workers_of_all(jobs, hosts, number, code, target):
    worker = jobs.write(f"""
        signal.signal({number}, lambda *_: (time.sleep(0.2), tell(f"saved{{rank}}"), sys.exit()))
        tell(f"attempt0-rank{{rank}}")
        time.sleep(600)
    """)
    launchers = [jobs.run(f"{STATIC} --node-rank {i}", worker, host=node) for i, node in enumerate(hosts(2))]
    reports(jobs, 0, 2)
    launchers[target].signal(number)
    assert launchers[target].wait() == code
    assert (launchers[1 - target].wait() == 0) == (code == 0)
    assert jobs.has("saved0") and jobs.has("saved1")


def test_local_addr_says_where_to_listen_when_the_name_cannot(jobs, hosts):
    nodes, worker = hosts(2, own_name_is_loopback=True), jobs.write(REPORT)
    launchers = [
        jobs.run(f"{STATIC} --node-rank {i} --local-addr {node.address}", worker, host=node)
        for i, node in enumerate(nodes)
    ]
    assert [env["GLOO_SOCKET_IFNAME"] for env in reports(jobs, 0, 2)] == ["eth0", "eth0"]
    assert nodes[0].listening() == ["10.77.0.1:29500"]
    finish(jobs, launchers)


def test_roles_number_their_own_workers(jobs, hosts):
    worker = jobs.write(REPORT)
    launchers = [
        jobs.run(f"--nnodes 3 --master-addr node1 --node-rank {i} --role {role}", worker, host=node)
        for (i, role), node in zip([(0, "actor"), (2, "actor"), (1, "learner")], hosts(3), strict=True)
    ]
    seen = [(env["ROLE_NAME"], env["ROLE_RANK"], env["ROLE_WORLD_SIZE"]) for env in reports(jobs, 0, 3)]
    assert seen == [("actor", "0", "2"), ("learner", "0", "1"), ("actor", "1", "2")]
    finish(jobs, launchers)


@pytest.mark.parametrize(("name", "address"), [("localhost", "127.0.0.1"), ("[::1]", "[::1]")])
def test_launchers_of_one_job_may_share_a_machine(jobs, hosts, name, address):
    (node,), worker = hosts(1), jobs.write(REPORT)
    flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {name}:4000"
    launchers = [jobs.run(flags, worker, host=node) for _ in range(2)]
    reports(jobs, 0, 2)
    assert node.listening() == [f"{address}:4000"]
    finish(jobs, launchers)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--node-rank 1 --nnodes 4"], "node1 has --nnodes 3:3, but node2 has 4:4"),
        (["--node-rank 1 --max-restarts 2"], "node1 has --max-restarts 0, but node2 has 2"),
        (["--node-rank 1", "--node-rank 1"], "both have --node-rank 1"),
    ],
)
def test_hosts_that_disagree_all_say_how(jobs, hosts, flags, message):
    worker = jobs.write(REPORT)
    launchers = [
        jobs.run(f"--nnodes 3 --master-addr node1 {own}", worker, host=node)
        for own, node in zip(["", *flags], hosts(3), strict=False)
    ]
    for launcher in launchers:
        assert message in launcher.fails(2)


def test_a_host_of_another_job_is_turned_away_and_the_job_goes_on(jobs, hosts):
    nodes, launchers = start_three(jobs, hosts, REPORT)
    stranger = jobs.run(ELASTIC + " --rdzv-id other", "worker.py", host=nodes[2])
    assert "node1 has --rdzv-id job, but node3 has other" in stranger.fails(2)
    finish(jobs, launchers)
    assert not jobs.has("attempt1-rank0")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--node-rank 1 --master-addr node2", "cannot reach node2:29500 within 0.5 s: Connection refused"),
        ("--node-rank 1 --master-addr node3", "cannot reach node3:29500 within 0.5 s"),
        ("--node-rank 1 --master-addr nobody", "within 0.5 s: its name does not resolve"),
        ("--node-rank 0 --master-addr node2", "node2 is not one of its addresses"),
        ("--node-rank 0 --master-addr node1", "needs at least 2 hosts and has 1 (node1)"),
        ("--master-addr node1 --local-addr node2", "--local-addr node2 is not an address of this host"),
    ],
)
def test_an_endpoint_that_cannot_work_gets_one_message(jobs, hosts, flags, message):
    nodes = hosts(3)
    nodes[2].cut()
    output = jobs.run(f"--nnodes 2 --rdzv-conf timeout=0.5 {flags}", "true", host=nodes[0]).fails()
    assert message in output
    assert output.count("\n") == 1


def test_a_port_that_another_program_has_gets_one_message(jobs, hosts):
    nodes = hosts(2)
    nodes[0].start(
        [sys.executable, "-c", "import socket, time; s = socket.create_server(('', 4000)); time.sleep(600)"]
    )
    eventually(nodes[0].listening, "the other program")
    flags = "--nnodes 2 --rdzv-endpoint node1:4000 --rdzv-conf timeout=1 --node-rank "
    first, second = (jobs.run(flags + str(i), "true", host=node) for i, node in enumerate(nodes))
    assert first.fails(2) == "lockstep: port 4000 on 10.77.0.1 is already in use: name another\n"
    assert "did not answer as a job's store within 1 s" in second.fails(1)


def test_ctrl_c_ends_a_wait_for_the_store(jobs, hosts):
    nodes = hosts(2)
    launcher = jobs.run(STATIC + " --node-rank 1", "true", host=nodes[1])
    eventually(lambda: len(nodes[1].processes()) == 2, "the supervisor")
    launcher.signal(signal.SIGINT)
    assert launcher.fails(130) == "lockstep: stopped by SIGINT\n"
