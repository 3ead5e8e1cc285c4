"""`Broker`: the handle that a program holds, on a control plane in a thread of its own."""

import contextlib
import os
import threading
from typing import Any

from rbmq.broker._access.listeners import check_exposure, listen_on_all
from rbmq.broker._settings import settings_of
from rocketbufs import Closed
from rocketnet._core import ConfigLike, Resource, Stage, parse_address, resolve_config


class Broker(Resource):
    """A broker inside this process, serving from when it is made until it is closed.

    No Python runs per message, so it keeps routing while the program holds the GIL.
    """

    _stage = Stage.RELAY

    def __init__(self, address: str | None = None, *, config: ConfigLike = None) -> None:
        # Clients do not pay for asyncio and uvloop.
        from rbmq.broker._loop import LoopThread
        from rbmq.broker._server import Server

        self._config = settings = resolve_config(config)
        self._source = _anchored(config)
        self._reloading = threading.Lock()
        with contextlib.ExitStack() as undo:
            # Logs are recovered first, so that meanwhile clients are refused and not kept waiting.
            server = Server(settings)
            undo.callback(server.shut_down)
            wanted = settings_of(settings).listen if address is None else address
            self._address, listeners = listen_on_all(wanted, settings)
            may_be_restart = bool(parse_address(wanted).port)
            server.listen_on(listeners, self._address, may_be_restart=may_be_restart)
            self._nats_address = None
            if (nats := settings_of(settings).nats) is not None:
                listeners = [*listeners, server.listen_for_nats(nats, settings)]
                self._nats_address = str(parse_address(listeners[-1].address))
            check_exposure(listeners, settings)
            self._listeners = list(listeners)
            self._http = None
            if (metrics := settings_of(settings).metrics) is not None:
                from rbmq.broker._monitoring.pages import Monitor, listen_for_monitors

                self._http = listen_for_monitors(metrics)
                undo.callback(self._http.close)
            self._thread = LoopThread(server, owner=self)
            undo.pop_all()
            if self._http:
                undo.callback(self._http.close)
            self._thread.await_ready()
            undo.callback(self._thread.stop)
            if self._http:
                self._http.serve(Monitor(self._thread).page)
            undo.pop_all()
        self._mark_open()

    @property
    def address(self) -> str:
        """Where it listens, with the port that was picked for port 0."""
        return self._address

    @property
    def metrics_address(self) -> str | None:
        """Where it serves /metrics and /healthz, if the config's `broker.metrics` is set."""
        return str(self._http.address) if self._http else None

    @property
    def nats_address(self) -> str | None:
        """Where it serves NATS clients, if the config's `broker.nats` is set."""
        return self._nats_address

    def stats(self) -> dict[str, Any]:
        """Totals, and an entry for each publisher, subscriber and log, ready for JSON."""
        self._check_open()
        return self._thread.stats()

    def reload(self, config: ConfigLike = None) -> None:
        """Read users, tokens, tenants, certificates and logs' settings again: from `config`, or
        else from where they came last. Only clients that have lost their right are disconnected.
        If anything is wrong with a file, it raises `ConfigError` and changes nothing.
        `LogError` means that all but some logs has been reloaded.
        """
        from rbmq.broker._access.reloading import read_again

        self._check_open()
        with self._reloading:
            source = self._source if config is None else config
            self._thread.reload(read_again(self._config, resolve_config(source), self._listeners))
            self._source = _anchored(source)

    def close(self) -> None:
        """Hand subscribers what was accepted, for 10 s at most, log what is left, and stop."""
        self._close(None)

    def _check_open(self) -> None:
        if not self._is_open():
            raise Closed("the broker is closed, or belongs to the process that forked this one")

    def _close(self, timeout: float | None) -> None:
        if self._is_open():
            self._thread.stop()
            if self._http:
                self._http.close()
            self._mark_closed()

    def __repr__(self) -> str:
        return f"<Broker on {self._address}>"


def _anchored(config: ConfigLike) -> ConfigLike:
    """The program may change its folder before a reload."""
    return os.path.abspath(config) if isinstance(config, str | os.PathLike) else config
