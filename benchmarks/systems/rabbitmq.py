"""RabbitMQ through pika: a fanout exchange, transient messages, and no acknowledgements."""

import atexit
import contextlib
import functools
import os
import signal
import socket
import ssl
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import pika

from benchmarks.systems.peer import Encrypting, certificates, find_program
from rbmq._bench.processes import RunFailed, child
from rbmq._bench.system import END, Server

# The rabbitmq-server on Debian's PATH is a wrapper that only root and the user rabbitmq may run.
_DEBIAN_SCRIPT = "/usr/lib/rabbitmq/bin/rabbitmq-server"
_SECONDS_TO_START = 120
_SETTINGS = """
listeners.tcp.1 = 127.0.0.1:{port}
tcp_listen_options.nodelay = true
listeners.ssl.1 = 127.0.0.1:{tls_port}
ssl_options.cacertfile = {ca}
ssl_options.certfile = {cert}
ssl_options.keyfile = {key}
ssl_options.versions.1 = tlsv1.3
ssl_options.ciphers.1 = TLS_AES_128_GCM_SHA256
heartbeat = 0
log.console = true
log.file = false
"""


class RabbitMq(Encrypting):
    """It starts slowly, so one server lasts for all runs, and is suspended between them.

    Its address is a port, and a prefix for the names of that run's exchanges.
    """

    name = "rabbitmq"
    # Where the server makes the folder for its data. None is the system's temporary folder.
    disk: Path | None = None

    def version(self) -> str:
        with self.serve(1) as server, connect(server.address) as connection:
            # BlockingConnection has no public way to these.
            properties = connection._impl.server_properties
        return f"RabbitMQ {properties['version']}, pika {pika.__version__}"

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        port, tls_port, pid = _lasting_server(self.disk)
        prefix = uuid.uuid4().hex[:8]
        address = (
            f"{tls_port} {prefix} {certificates()['ca']}" if self.encrypts else f"{port} {prefix}"
        )
        os.kill(pid, signal.SIGCONT)
        try:
            yield Server(address, pid)
        finally:
            os.kill(pid, signal.SIGSTOP)

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        with connect(address) as connection:
            channel = connection.channel()
            exchange = _exchange(channel, address, "data")
            for burst in bursts:
                for _ in repeat(None, burst):
                    channel.basic_publish(exchange, "", payload)
            channel.basic_publish(exchange, "", END)

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        count = 0

        def on_message(_channel: object, _method: object, _properties: object, body: bytes) -> None:
            nonlocal count
            if len(body) == size:
                count += 1
            else:
                done(count)

        channel = connect(address).channel()
        channel.basic_consume(_queue(channel, address, "data"), on_message, auto_ack=True)
        ready()
        channel.start_consuming()

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        channel = connect(address).channel()
        exchange = _exchange(channel, address, "ping")
        echoes = channel.consume(_queue(channel, address, "pong"), auto_ack=True)
        for _ in laps:
            channel.basic_publish(exchange, "", payload)
            next(echoes)

    def send_pings(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        with connect(address) as connection:
            channel = connection.channel()
            exchange = _exchange(channel, address, "ping")
            for burst in bursts:
                for _ in repeat(None, burst):
                    channel.basic_publish(exchange, "", payload)

    def receive_pongs(
        self, address: str, ready: Callable[[], None], arrived: Callable[[], None]
    ) -> None:
        channel = connect(address).channel()
        channel.basic_consume(_queue(channel, address, "pong"), lambda *_: arrived(), auto_ack=True)
        ready()
        channel.start_consuming()

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        channel = connect(address).channel()
        exchange, queue = _exchange(channel, address, "pong"), _queue(channel, address, "ping")
        ready()
        for _, _, body in channel.consume(queue, auto_ack=True):
            channel.basic_publish(exchange, "", body)


def connect(address: str) -> Any:
    port, _, *authority = address.split(" ", 2)
    parameters = pika.ConnectionParameters("127.0.0.1", int(port), heartbeat=0)
    if authority:
        context = ssl.create_default_context(cafile=authority[0])
        parameters.ssl_options = pika.SSLOptions(context, "127.0.0.1")
    return pika.BlockingConnection(parameters)


def _exchange(channel: Any, address: str, topic: str) -> str:
    name = f"{address.split()[1]}.{topic}"
    channel.exchange_declare(name, "fanout")
    return name


def _queue(channel: Any, address: str, topic: str) -> str:
    """A queue of every message on the topic, which goes when its connection does."""
    name: str = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(name, _exchange(channel, address, topic))
    return name


@functools.cache
def _lasting_server(disk: Path | None) -> tuple[int, int, int]:
    with contextlib.ExitStack() as stack:
        ports_and_pid = stack.enter_context(_run_server(disk))
        atexit.register(stack.pop_all().close)
    return ports_and_pid


@contextlib.contextmanager
def _run_server(disk: Path | None) -> Iterator[tuple[int, int, int]]:
    """Yield the plain and the TLS port, and the Erlang machine's pid. Its children die with it."""
    script = _DEBIAN_SCRIPT if os.path.exists(_DEBIAN_SCRIPT) else find_program("rabbitmq-server")
    port, tls_port, distribution_port, epmd_port = _free_ports(4)
    settings = _SETTINGS.format(port=port, tls_port=tls_port, **certificates())
    with tempfile.TemporaryDirectory(dir=disk) as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "rabbitmq.conf").write_text(settings)
        variables = _variables(folder, distribution_port, epmd_port)
        options = {"cwd": folder, "env": variables, "stdout": log, "stderr": log}
        # Left to itself, Erlang starts epmd as a daemon, which stays for ever.
        with child([find_program("epmd")], **options), child([script], **options) as server:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not (_answers(port) and _answers(tls_port)):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RunFailed(f"rabbitmq-server did not start: {log.read()}")
                time.sleep(0.1)
            yield port, tls_port, server.pid


def _variables(folder: str, distribution_port: int, epmd_port: int) -> dict[str, str]:
    """An environment in which the server shares no file, name or port with an installed one."""
    files = {
        "CONFIG_FILE": "rabbitmq.conf",
        "ADVANCED_CONFIG_FILE": "advanced.config",
        "CONF_ENV_FILE": "rabbitmq-env.conf",
        "ENABLED_PLUGINS_FILE": "enabled_plugins",
        "MNESIA_BASE": "data",
        "LOG_BASE": "log",
    }
    return {
        **{f"RABBITMQ_{name}": os.path.join(folder, file) for name, file in files.items()},
        "PATH": os.pathsep.join(os.get_exec_path()),
        "HOME": folder,
        "LANG": "C.UTF-8",
        "RABBITMQ_NODENAME": f"bench{os.getpid()}@localhost",
        "RABBITMQ_DIST_PORT": str(distribution_port),
        # Quorum queues would otherwise sync their log before each confirmation.
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-ra wal_sync_method none",
        "ERL_EPMD_PORT": str(epmd_port),
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        # The script then becomes the Erlang machine, where otherwise it would be its parent.
        "RUNNING_UNDER_SYSTEMD": "true",
    }


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
