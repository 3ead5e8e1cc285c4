"""`Listener`: where connections come in."""

import logging
import threading
from collections.abc import Callable
from typing import ClassVar, TypeVar

from rocketnet._address import parse_address
from rocketnet._config import ConfigLike, resolve_config
from rocketnet._connection import Connection
from rocketnet._core.acceptor import Acceptor
from rocketnet._core.dispatcher import Dispatcher, check_callback, run_callback
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.lifetime import Resource, Stage
from rocketnet._errors import Closed, Timeout, TransportUnavailable, UsageError
from rocketnet._locked_memory import fit_to_transport
from rocketnet._transports import listen

_log = logging.getLogger("rocketnet")
_T = TypeVar("_T")


class Listener(Resource):
    """Listens for connections. Connecting succeeds before `accept` is called."""

    _stage = Stage.CONNECTION
    _most_subscriptions: ClassVar[int | None] = None
    """For each connection, in place of the protocol's limit."""

    def __init__(self, address: str, *, config: ConfigLike = None) -> None:
        wanted = parse_address(address)
        self._config = fit_to_transport(resolve_config(config), wanted.scheme)
        self._transport = wanted.scheme or self._config.transport
        listening, bound = listen(self._transport, wanted, self._config)
        self._address = f"{wanted.scheme}://{bound}" if wanted.scheme else str(bound)
        self._acceptor = self._make_acceptor(listening)
        self._refusals = 0
        self._outage: str | None = None
        self._callback: Callable[[Connection], object] | None = None
        self._dispatcher: Dispatcher | None = None
        self._lock = threading.Lock()
        self._mark_open()
        if self._config.tls and self._transport != "tcp":
            _log.warning(
                "the %s listener on %s is not encrypted: [tls] covers only tcp",
                self._transport,
                bound,
            )

    @property
    def address(self) -> str:
        """Where it listens, with the port that was picked for port 0."""
        return self._address

    def accept(self, timeout: float | None = None) -> Connection:
        """The next connection."""
        if self._callback is not None and self._is_open():
            raise UsageError("the connection callback takes the place of accept")
        return self._accept(timeout)

    def set_conn_cb(self, callback: Callable[[Connection], object] | None) -> None:
        """Call `callback(connection)` for each connection, in place of `accept`."""
        check_callback(callback)
        if not self._is_open():
            raise Closed("the listener is closed")
        with self._lock:
            self._callback = callback
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(self._on_news, "rocketbufs-listener")
            self._dispatcher.keep_owner(callback is not None)
            self._acceptor.bind(self._dispatcher.mailbox, 0)

    def close(self) -> None:
        """Stop listening. Connections that were accepted stay open."""
        self._close(None)

    def _close(self, timeout: float | None) -> None:
        if self._acceptor._inherited:
            return
        self._mark_closed()
        self._acceptor.close()
        if self._dispatcher:
            self._dispatcher.stop()

    def _make_acceptor(self, listening: Endpoint) -> Acceptor:
        return Acceptor(listening, self._config, self._most_subscriptions)

    def _accept(self, timeout: float | None) -> Connection:
        link = self._take(self._acceptor.accept, timeout)
        return Connection._accepted(link, self._transport, self._config)

    def _take(self, accept: Callable[[float | None], _T], timeout: float | None) -> _T:
        try:
            return accept(timeout)
        except TransportUnavailable as error:
            raise TransportUnavailable(f"{self._address} takes no connections: {error}") from None
        finally:
            self._log_refusals()

    def _poll(self, accept: Callable[[float], _T]) -> _T | None:
        try:
            return accept(0)
        except Timeout:
            self._note_outage(None)
        except TransportUnavailable as error:
            self._note_outage(str(error))
        return None

    def _note_outage(self, outage: str | None) -> None:
        if outage and not self._outage:
            _log.warning("%s", outage)
        elif self._outage and not outage:
            _log.warning("%s takes connections again", self._address)
        self._outage = outage

    def _log_refusals(self) -> None:
        count, reason = self._acceptor.take_refusals()
        self._refusals += count
        if count:
            others = f" (and {count - 1} more before it)" if count > 1 else ""
            _log.warning("%s refused a connection: %s%s", self._address, reason, others)

    def _on_news(self, token: int | None) -> None:
        while (callback := self._callback) and (connection := self._poll(self._accept)):
            run_callback(callback, connection)

    def __del__(self) -> None:
        """The acceptor closes itself, and has nothing to wait for."""
        if dispatcher := getattr(self, "_dispatcher", None):
            dispatcher.mailbox.close()

    def __repr__(self) -> str:
        return f"<Listener on {self._address}>"
