"""What all the other brokers have in common."""

import atexit
import contextlib
import copy
import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Self, TypeVar

from examples.certificates import make_certificates
from rbmq._bench.processes import RunFailed, child
from rbmq._bench.system import Server, System

_T = TypeVar("_T")

_SECONDS_TO_START = 30
_kept_open: list[object] = []


class Peer(System):
    """A system that gets every setting known to speed it up. RBMQ runs on its defaults."""

    environment: ClassVar[Mapping[str, str]] = {
        # Without these, glibc maps and unmaps memory for each large message.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        # Collecting garbage rarely gains nats-server a third at 1 KiB, and costs it memory.
        "GOGC": "1600",
        "GOMEMLIMIT": "8GiB",
    }
    # One that does not is a rival to RBMQ over shared memory alone.
    crosses_networks: ClassVar[bool] = True

    @abstractmethod
    def version(self) -> str:
        """Name the releases of the broker and the client."""


class Encrypting(Peer):
    """A peer that can encrypt every hop. Its address then ends with what a client has to trust."""

    encrypts = False
    # How it does, for the report.
    encryption: ClassVar[str] = "TLS 1.3 with AES-128-GCM"

    def encrypted(self) -> Self:
        twin = copy.copy(self)
        twin.encrypts = True
        return twin


@functools.cache
def certificates() -> dict[str, str]:
    """The paths of `ca`, `cert` and `key`, which last as long as this process."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return make_certificates(Path(folder.name))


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
    name: str,
    settings: str,
    *flags: str,
    parent: Path | None = None,
    files: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """Run `name flags FILE`, where the file holds the settings with a free `{port}` filled in.

    It works in a temporary folder, which is made in `parent`.
    """
    port = free_port()
    with tempfile.TemporaryDirectory(dir=parent) as folder, tempfile.TemporaryFile("w+") as log:
        with open(os.path.join(folder, "settings"), "w") as file:
            file.write(settings.format(port=port, **files or {}))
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


@contextlib.contextmanager
def run_tls_server(name: str, settings: str, *flags: str) -> Iterator[Server]:
    """The same, for settings that name `{ca}`, `{cert}` or `{key}`. The address ends with `ca`."""
    with run_server(name, settings, *flags, files=certificates()) as server:
        yield server._replace(address=f"{server.address} {certificates()['ca']}")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
