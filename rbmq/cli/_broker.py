"""`rbmq broker`"""

import contextlib
import os
import resource
import socket
import threading
from collections.abc import Callable
from typing import Annotated

import typer

import rbmq
from rbmq.cli._options import ConfigOption
from rbmq.cli._signals import GLANCE, on_hangup, on_stop
from rbmq.cli._terminal import say
from rocketbufs import Config
from rocketnet._core import PATIENCE, resolve_config


def broker(
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Port 0 picks a free one. Default: the config's, else 127.0.0.1:7420.",
        ),
    ] = None,
    data_dir: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where logs are kept. Default: the config's."),
    ] = None,
    nats: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Serve NATS clients there too. Default: the config's, else not at all.",
        ),
    ] = None,
    anonymous: Annotated[
        bool,
        typer.Option(
            "--anonymous",
            help="Listen beyond loopback with no users: whoever connects may do everything.",
        ),
    ] = False,
    etcd: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT,...",
            help="Join the cluster that this etcd keeps. Default: the config's, else run alone.",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where the cluster and its clients reach this broker. Default: where it listens.",
        ),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Run a broker until Ctrl-C or SIGTERM. SIGHUP has it read its config again.

    Before it exits, it hands its subscribers what it has accepted, for 10 seconds at most.
    """
    stopped = threading.Event()
    on_stop(stopped.set)
    hangups: list[None] = []
    on_hangup(lambda: hangups.append(None))

    def read_settings() -> Config:
        settings = resolve_config(config)
        if anonymous:
            settings = settings.replace(broker={"anonymous": True})
        settings = _override(settings, "broker", "data_dir", data_dir)
        settings = _override(settings, "broker", "nats", nats)
        settings = _override(settings, "cluster", "etcd", etcd)
        return _override(settings, "cluster", "advertise", advertise)

    settings = read_settings()
    if advertise is not None and not settings.cluster.etcd:
        raise typer.BadParameter("it is for a cluster; add --etcd", param_hint="--advertise")
    # Each client takes a descriptor, and the soft limit is often only 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with rbmq.Broker(listen, config=settings) as server:
        say(f"listening on {server.address}")
        if server.metrics_address:
            say(f"metrics on {server.metrics_address}")
        if server.nats_address:
            say(f"NATS clients on {server.nats_address}")
        _tell_systemd("READY=1")
        while not stopped.wait(GLANCE):
            if hangups:
                hangups.clear()
                _reload(server, read_settings)
        _tell_systemd("STOPPING=1")


def _reload(server: "rbmq.Broker", read_settings: Callable[[], Config]) -> None:
    with contextlib.suppress(OSError):  # The signal may mean that its terminal has gone.
        try:
            server.reload(read_settings())
        except rbmq.LogError as error:
            say(f"rbmq: {error}")
        except (rbmq.Error, OSError) as error:
            say(f"rbmq: not reloaded: {error}")
        else:
            say("reloaded")


def _override(settings: Config, table: str, key: str, value: str | None) -> Config:
    try:
        return settings if value is None else settings.replace(**{table: {key: value}})
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=f"--{key.replace('_', '-')}") from None


def _tell_systemd(state: str) -> None:
    """As sd_notify(3) does, if a service of Type=notify runs this."""
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as teller:
            teller.settimeout(PATIENCE)
            teller.sendto(state.encode(), f"\0{path[1:]}" if path.startswith("@") else path)
    except OSError as error:
        say(f"rbmq: cannot send {state} to NOTIFY_SOCKET {path}: {error}")
