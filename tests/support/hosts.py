"""Several hosts on this machine, for tests of what crosses a network.

A host is a set of namespaces: its own network stack, host name and /etc/hosts. Their links meet on a bridge
in one more namespace, so nothing touches the machine's own network, and all vanishes with its processes.

    def test_something(hosts):
        a, b = hosts(2)
        server = a.start(["server", a.address])
        b.run(["client", a.name])
        b.cut()
"""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

SUBNET = "10.77.0"


class Namespaces:
    """New namespaces, which a process holds open until it is killed or the test's process ends."""

    def __init__(self):
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.started = []
        if not self.holder.stdout.readline():
            self.holder.communicate()
            pytest.skip("this machine does not allow new namespaces")
        self.network = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        assert self.network != os.readlink("/proc/self/ns/net")

    def wrap(self, command, cwd=None):
        """The command line that runs `command` here. It keeps its process id."""
        folder = f"--wdns={Path(cwd or '.').absolute()}"
        enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount", folder]
        return [*enter, *map(str, command)]

    def start(self, command, cwd=None, **options):
        """As subprocess.Popen."""
        self.started.append(subprocess.Popen(self.wrap(command, cwd), **options))
        return self.started[-1]

    def run(self, command, cwd=None, **options):
        """As subprocess.run, with captured text and a time limit."""
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        return subprocess.run(self.wrap(command, cwd), **options)

    def shell(self, script):
        result = self.run(["sh", "-ec", script])
        assert result.returncode == 0, result.stderr

    def processes(self):
        """The ids of all that was started here and still runs, descendants included."""
        pids = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(folder / "ns/net") == self.network:
                    pids.append(int(folder.name))
        return [pid for pid in pids if pid != self.holder.pid]

    def kill(self):
        """Kills everything here. All is stopped first, so that no process sees another die."""
        while pids := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
            time.sleep(0.01)

    def close(self):
        self.kill()
        for process in [*self.started, self.holder]:
            process.kill()
            process.wait()
        self.holder.communicate()


class Host(Namespaces):
    """One host. Its interface is eth0."""

    def __init__(self, switch, number):
        super().__init__()
        self.switch = switch
        self.name = f"node{number}"
        self.address = f"{SUBNET}.{number}"

    def connect(self, folder, own_name_is_loopback):
        names = {f"node{number}": f"{SUBNET}.{number}" for number in range(1, 255)}
        if own_name_is_loopback:
            names[self.name] = "127.0.1.1"
        table = folder / f"{self.name}.hosts"
        table.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in names.items()))
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.switch.shell(f"""
            ip link add {self.name} type veth peer name eth0 netns {self.holder.pid}
            ip link set {self.name} master bridge0 up""")
        self.shell(f"""
            hostname {self.name}
            mount --bind '{table}' /etc/hosts
            mount --bind '{folder}/nsswitch.conf' /etc/nsswitch.conf
            ip address add {self.address}/24 dev eth0
            ip link set lo up
            ip link set eth0 up""")

    def cut(self):
        """Drops its packets from now on, and tells nobody. With kill(), this is a power failure."""
        self.switch.shell(f"ip link set {self.name} nomaster")

    def mend(self):
        self.switch.shell(f"ip link set {self.name} master bridge0")

    def bytes_sent(self):
        rows = Path(f"/proc/{self.holder.pid}/net/dev").read_text().splitlines()
        return next(int(row.split(":")[1].split()[8]) for row in rows if "eth0:" in row)

    def listening(self):
        """Its listening TCP sockets, as "address:port"."""
        return sorted(line.split()[3] for line in self.run(["ss", "-ltnH"]).stdout.splitlines())


class Network:
    """Call it to add hosts: node1 at 10.77.0.1, node2 at 10.77.0.2, and so on."""

    def __init__(self, folder):
        if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
            pytest.skip("hosts need root and iproute2")
        self.folder = folder
        self.hosts = []
        self.switch = Namespaces()
        self.switch.shell("ip link add bridge0 up type bridge")

    def __call__(self, count, own_name_is_loopback=False):
        """With `own_name_is_loopback`, a host resolves its own name to 127.0.1.1, as Debian does."""
        for _ in range(count):
            self.hosts.append(Host(self.switch, len(self.hosts) + 1))
            self.hosts[-1].connect(self.folder, own_name_is_loopback)
        return self.hosts[-count:]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for namespaces in [*self.hosts, self.switch]:
            namespaces.close()


@pytest.fixture
def hosts(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as network:
        yield network
