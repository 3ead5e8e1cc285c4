"""What all the other brokers have in common."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar, TypeVar

from rbmq._bench.processes import RunFailed, child
from rbmq._bench.system import Server, System

_T = TypeVar("_T")

_SECONDS_TO_START = 30
_kept_open: list[object] = []


class Peer(System):
    """A system that gets every setting known to speed it up. RBMQ runs on its defaults."""

    # Without these, glibc maps and unmaps memory for each large message.
    environment: ClassVar[Mapping[str, str]] = {
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    }
    # One that does not is a rival to RBMQ over shared memory alone.
    crosses_networks: ClassVar[bool] = True

    @abstractmethod
    def version(self) -> str:
        """Name the releases of the broker and the client."""


def keep_open(client: _T) -> _T:
    """Hold a client until its process ends: for one that has no flush, or works by callbacks."""
    _kept_open.append(client)
    return client


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return int(placeholder.getsockname()[1])


def find_program(name: str) -> str:
    """Find a server. Debian puts some in /usr/sbin, which is not on a user's PATH."""
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if path is None:
        raise RunFailed(f"{name} is not installed; run `sudo apt-get install {name}`")
    return path


def program_version(name: str) -> str:
    """What a server says to `--version`."""
    return subprocess.check_output([find_program(name), "--version"], text=True).strip()


@contextlib.contextmanager
def run_server(
    name: str, settings: str, *flags: str, parent: Path | None = None
) -> Iterator[Server]:
    """Run `name flags FILE`, where the file holds the settings with a free `{port}` filled in.

    It works in a temporary folder, which is made in `parent`.
    """
    port = free_port()
    with tempfile.TemporaryDirectory(dir=parent) as folder, tempfile.TemporaryFile("w+") as log:
        with open(os.path.join(folder, "settings"), "w") as file:
            file.write(settings.format(port=port))
        command = [find_program(name), *flags, file.name]
        variables = {**os.environ, **Peer.environment}
        with child(command, cwd=folder, env=variables, stdout=log, stderr=log) as process:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RunFailed(f"{name} did not start: {log.read()}")
                time.sleep(0.01)
            yield Server(f"127.0.0.1:{port}", process.pid)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
