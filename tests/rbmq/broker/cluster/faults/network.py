"""The hosts of a fault run, and the links between them."""

import contextlib
import itertools
import os
import subprocess
from collections import namedtuple

# `prefix` is the command that runs a program there.
Host = namedtuple("Host", "address prefix")

# A run has a network, mounts and process ids of its own. So it reaches nothing else, and all its
# namespaces and processes end with it, however it ends.
ISOLATE = [
    "unshare",
    *(["--user", "--map-root-user"] if os.geteuid() else []),
    *("--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
]
# ip and nft are in folders that only root has on its path.
TOOLS = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "LD_PRELOAD": ""}


def _run(*command, script=None):
    done = subprocess.run(command, input=script, env=TOOLS, capture_output=True, text=True)
    assert not done.returncode, f"cannot make the test's network: {command}: {done.stderr}"


class Loopback:
    """It cannot be cut."""

    def __init__(self, address):
        self.clients = Host(address, ())

    def add_host(self):
        return self.clients


class Bridge:
    """A namespace for each host. The clients are in this process, which runs under ISOLATE."""

    def __init__(self):
        assert os.getpid() == 1, "this would change the machine's own network"
        self.clients = Host("10.77.0.1", ())
        self._numbers = itertools.count(2)
        self._cuts = []
        _run("mount", "-t", "tmpfs", "tmpfs", "/run")
        script = f"""
            link set lo up
            link add name hub up type bridge
            address add {self.clients.address}/24 dev hub
        """
        _run("ip", "-batch", "-", script=script)

    def add_host(self):
        number = next(self._numbers)
        name, address = f"host{number}", f"10.77.0.{number}"
        script = f"""
            netns add {name}
            link add name {name} up master hub type veth peer name eth0 netns {name}
        """
        _run("ip", "-batch", "-", script=script)
        script = f"link set lo up\nlink set eth0 up\naddress add {address}/24 dev eth0\n"
        _run("ip", "-netns", name, "-batch", "-", script=script)
        return Host(address, ("nsenter", f"--net=/run/netns/{name}"))

    @contextlib.contextmanager
    def cutting(self, links):
        """Drops the packets of each (sender, receiver) without a word. Cuts may overlap."""
        self._cuts += links
        self._filter(links)
        yield
        for link in links:
            self._cuts.remove(link)
        self._filter(links)

    def _filter(self, changed):
        for host in {receiver for _, receiver in changed}:
            senders = {sender.address for sender, receiver in self._cuts if receiver == host}
            drops = "".join(f"ip saddr {sender} drop; " for sender in senders)
            chain = f"chain cuts {{ type filter hook input priority 0; {drops}}}"
            script = f"flush ruleset\ntable ip faults {{\n{chain}\n}}\n"
            _run(*host.prefix, "nft", "-f", "-", script=script)
