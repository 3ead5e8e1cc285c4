"""etcd and the brokers of a cluster, as processes on this machine."""

import errno
import json
import os
import platform
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

PATIENCE = 60.0
PORTS = range(10_000, 32_000)
"""Below those that the system hands out, so they stay free across a restart."""


class StartFailed(OSError):
    """A process ended, or took too long, before it was ready. The message has its output."""


def free_ports(host: str, count: int = 1) -> list[int]:
    ports: list[int] = []
    while len(ports) < count:
        port = random.SystemRandom().choice(PORTS)
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            try:
                probe.bind((host, port))
            except OSError as error:
                # An address in another network namespace cannot be tried from here.
                if error.errno != errno.EADDRNOTAVAIL:
                    continue
        if port not in _given:
            _given.add(port)
            ports.append(port)
    return ports


_given: set[int] = set()


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Process:
    """It can be started again after it has ended. `prefix` is a command that runs it."""

    def __init__(self, folder: Path, prefix: Sequence[str]) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.prefix = prefix
        self.env: dict[str, str] = {}
        """Added to its environment."""
        self.process: subprocess.Popen[bytes] | None = None
        self._output = self.folder / "output.txt"
        self._output.touch()
        self._output_before = 0

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def output(self) -> str:
        """All that it has written, in all its runs."""
        return self._output.read_text(errors="replace")

    def send(self, number: int) -> None:
        """After SIGSTOP it waits, since threads run on for a moment when that has been sent."""
        if self.process and self.is_running:
            self.process.send_signal(number)
            if number == signal.SIGSTOP:
                os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self) -> int | None:
        """With SIGTERM. Returns its exit status."""
        if self.process is None:
            return None
        self.send(signal.SIGTERM)
        self.send(signal.SIGCONT)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _launch(self, command: Sequence[str]) -> None:
        if self.is_running:
            raise StartFailed(f"the process in {self.folder} is running already")
        self._output_before = self._output.stat().st_size
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                [*self.prefix, *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | self.env,
            )

    def _await(self, words: bytes) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            is_hopeless = not self.is_running or time.monotonic() > deadline
            if words in (said := self._output.read_bytes()[self._output_before :]):
                return
            if is_hopeless:
                self.kill()
                raise StartFailed(f"{self.folder} did not start:\n{said.decode(errors='replace')}")
            time.sleep(0.02)


class Etcd(_Process):
    """A member of etcd: the only one, unless `options` say otherwise. It runs from `start`."""

    def __init__(
        self,
        folder: Path,
        host: str = "127.0.0.1",
        prefix: Sequence[str] = (),
        options: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(folder, prefix)
        self.address, peers = (_address(host, port) for port in free_ports(host, 2))
        self.data_dir = self.folder / "data"
        url = f"{'https' if 'cert-file' in (options or {}) else 'http'}://{self.address}"
        self.options = {
            "name": self.folder.name,
            "data-dir": str(self.data_dir),
            "listen-client-urls": url,
            "advertise-client-urls": url,
            "listen-peer-urls": f"http://{peers}",
            "initial-advertise-peer-urls": f"http://{peers}",
            "initial-cluster": f"{self.folder.name}=http://{peers}",
            "auto-compaction-retention": "1h",
            **(options or {}),
        }

    def start(self, wait: bool = True) -> Self:
        if (program := shutil.which("etcd")) is None:
            raise StartFailed("etcd is not on the path; install it (Debian: etcd-server)")
        self.env["LD_PRELOAD"] = ""  # Go's runtime can hang under a sanitizer that is meant for us.
        if platform.machine() == "aarch64":  # Before 3.5, it asks for that.
            self.env["ETCD_UNSUPPORTED_ARCH"] = "arm64"
        self._launch([program, *(f"--{key}={value}" for key, value in self.options.items())])
        return self.await_ready() if wait else self

    def await_ready(self) -> Self:
        self._await(b"ready to serve client requests")
        return self


class BrokerProcess(_Process):
    """`rbmq broker` in the cluster `name`, always on the same port. It runs from `start`.

    `config` is as the keywords of `Config`, and is written anew at each start.
    """

    def __init__(
        self,
        folder: Path,
        etcd: Etcd | str,
        name: str,
        host: str = "127.0.0.1",
        prefix: Sequence[str] = (),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(folder, prefix)
        self.address = _address(host, *free_ports(host))
        self.data_dir = self.folder / "data"
        self.settings = settings = dict(config or {})
        own = {"listen": self.address, "data_dir": str(self.data_dir)}
        settings["broker"] = own | settings.get("broker", {})
        own = {"etcd": etcd if isinstance(etcd, str) else etcd.address, "name": name}
        settings["cluster"] = own | settings.get("cluster", {})

    @property
    def id(self) -> str:
        """It has one from its first start."""
        return str(json.loads((self.data_dir / "cluster.json").read_text())["broker"])

    def write_config(self) -> Path:
        path = self.folder / "broker.toml"
        path.write_text("".join(toml_lines(self.settings)))
        return path

    def start(self, wait: bool = True) -> Self:
        self._launch([sys.executable, "-m", "rbmq", "broker", f"--config={self.write_config()}"])
        return self.await_ready() if wait else self

    def await_ready(self) -> Self:
        self._await(b"listening on ")
        return self


def toml_lines(table: Mapping[str, Any], home: str = "") -> Iterator[str]:
    for key, value in table.items():
        path = home + json.dumps(key)
        if isinstance(value, Mapping) and value:
            yield from toml_lines(value, f"{path}.")
        elif value is not None:
            yield f"{path} = {json.dumps(value, default=str)}\n"
