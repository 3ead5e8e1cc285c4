"""`ROut`: the producer's end of buffers."""

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from rocketbufs._control import ControlCallback, check_connection, hand_over_messages
from rocketbufs._producer import Producer
from rocketbufs._rin import RIn
from rocketnet import BufferFull, Closed, Config, Connection, ConnectionLost
from rocketnet._core import (
    ABORTED,
    OUT,
    BytesLike,
    Deadline,
    Dispatcher,
    Resource,
    Stage,
    Timeout,
    UsageError,
    check_callback,
    fit_to_transport,
    resolve_config,
    run_callback,
)

_log = logging.getLogger("rocketbufs")
_BUFFERS = 0
# When all has left by the end of a close's timeout, how long the answer that it arrived may take.
_LAST_ANSWER = 0.25
_MOST_UNHEARD = 1024


class ROut(Producer, Resource):
    """Buffers that the `RIn` on each of its connections may subscribe to.

    A buffer's defaults come from the config of the first connection, or the usual one before that.
    """

    _stage = Stage.SENDER

    def __init__(self, *connections: Connection) -> None:
        self._connections: dict[int, Connection] = {}
        self._tokens = itertools.count(_BUFFERS + 1)
        self._config: Config | None = None
        self._sources: set[RIn] = set()
        # Connections that have ended, with control messages that wait for a callback.
        self._unheard: deque[Connection] = deque(maxlen=_MOST_UNHEARD)
        self._on_delivered: Callable[[Any], object] | None = None
        self._on_control: ControlCallback | None = None
        self._closing = self._failed = False
        self._lock = threading.Lock()
        self._dispatcher = Dispatcher(self._on_news, "rocketbufs-rout")
        self._bind(self._dispatcher.mailbox, _BUFFERS)
        self._mark_open()
        for connection in connections:
            self.add_conn(connection)

    def add_conn(self, connection: Connection) -> None:
        """Serve the `RIn` at the other end of `connection` too."""
        check_connection(connection)
        self._check_open()
        connection._link.attach(OUT)
        connection._is_sending = True
        self._config = self._config or connection._config
        token = next(self._tokens)
        self._connections[token] = connection
        self._add_link(connection._link)
        connection._link.bind(self._dispatcher.mailbox, OUT, token)
        self._take_stock()

    def create_buffer(
        self, bid: int, size: int | None = None, *, flow_control: bool | None = None
    ) -> None:
        """Make a buffer of `size` bytes. Without flow control it never waits for a subscriber."""
        if size is None:
            size = self._defaults().buffer_size
        if flow_control is None:
            flow_control = bool(self._defaults().flow_control)
        self._create_buffer(bid, size, not flow_control)

    def splice(self, rin: RIn, bid: int) -> None:
        """Forward a buffer that `rin` subscribes to, with no copy, and consume it."""
        if not isinstance(rin, RIn):
            raise TypeError(f"expected an RIn, not {type(rin).__name__}")
        rin._splice(bid, self, not (self._config or rin._connection._config).flow_control)
        with self._lock:
            self._sources.add(rin)
        self._take_stock()

    def set_data_delivered_cb(self, callback: Callable[[Any], object] | None) -> None:
        """Call `callback(ctx)` for each later segment, once it has gone to every subscriber."""
        check_callback(callback)
        self._check_open()
        self._on_delivered = callback
        self._take_stock()
        self._track_deliveries()

    def send_control_msg(self, data: BytesLike, to: Connection | None = None) -> None:
        """Send up to 4 KiB to one `RIn`, or to all. It passes while data is stalled."""
        self._check_open()
        connections = list(self._connections.values())
        if to is not None:
            if to not in connections and not to._link.ending(OUT):
                raise UsageError(f"{to!r} is not one of this ROut's; call add_conn first")
            to._link.send_control(OUT, data)
            return
        refusal = None
        for connection in connections:
            try:
                with contextlib.suppress(Closed, ConnectionLost):
                    connection._link.send_control(OUT, data)
            except BufferFull as error:
                refusal = error  # The others still get it.
        if refusal:
            raise refusal

    def set_control_msg_cb(self, callback: ControlCallback | None) -> None:
        """Call `callback(connection, data)` for each control message from an `RIn`."""
        check_callback(callback)
        self._check_open()
        self._on_control = callback
        self._take_stock()
        self._bind(self._dispatcher.mailbox, _BUFFERS)
        for token, connection in list(self._connections.items()):
            connection._link.bind(self._dispatcher.mailbox, OUT, token)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all that was delivered has reached the buffer of every subscriber."""
        self._check_open()
        self._flush(timeout)
        if not self._is_open():
            self._check_open()

    def close(self, timeout: float | None = None) -> None:
        """Flush, then close. After `timeout` it closes anyway, and says how much was not sent."""
        self._close(timeout)

    def _begin_exit(self) -> None:
        self._take_stock()
        super()._begin_exit()

    def _close_or_log(self, timeout: float | None) -> None:
        """It has a timeout only if an exception is why it is closed."""
        self._failed = timeout is not None and not self._closing
        super()._close_or_log(timeout)

    def _close(self, timeout: float | None) -> None:
        if not self._is_open():
            return
        Deadline(timeout)
        self._closing = True
        # Stopping tells the subscribers that nothing is missing.
        if not self._failed:
            self._stop()
        try:
            self._flush_before_closing(timeout)
        except Timeout:
            links = [connection._link for connection in list(self._connections.values())]
            unsent = sum(link.unsent or link.unconfirmed for link in links)
            self._let_go(quietly=True)
            if unsent:
                raise Timeout(
                    f"closed the ROut with {unsent} bytes not sent, or not known to have arrived: "
                    "a subscriber is not consuming"
                ) from None
        finally:
            self._let_go(quietly=False)

    def _flush_before_closing(self, timeout: float | None) -> None:
        try:
            self._flush(timeout)
        except Timeout:
            if any(connection._link.unsent for connection in list(self._connections.values())):
                raise
            self._flush(_LAST_ANSWER)

    def _let_go(self, quietly: bool) -> None:
        if not self._is_open():
            return
        self._mark_closed()
        self._sources = set()
        self._unheard.clear()
        taken = [self._connections.pop(token, None) for token in list(self._connections)]
        connections = [connection for connection in taken if connection]
        for connection in connections:
            if self._failed:
                connection._link.close(ABORTED)
            connection._is_sending = False
            connection._link.detach(OUT)
        self._stop()
        for connection in connections:
            connection._settle()
            if not quietly:
                _log_unsent(connection)
        self._dispatcher.stop()
        self._take_stock()

    def _flush(self, timeout: float | None) -> None:
        deadline = Deadline(timeout)
        links = [connection._link for connection in list(self._connections.values())]
        for link, flush in [(link, link.start_flush()) for link in links]:
            with contextlib.suppress(Closed, ConnectionLost):
                link.await_flush(flush, deadline.left())

    def _defaults(self) -> Config:
        return self._config or fit_to_transport(resolve_config(None), None)

    def _check_open(self) -> None:
        if self._closing or not self._is_open():
            raise Closed("the ROut is closed, or belongs to the process that forked this one")

    def _take_stock(self) -> None:
        """It stays alive by itself, and its sources too, while it has work of its own to do."""
        with self._lock:
            losses = []
            splices, loss = self._tidy()
            while loss:
                if not self._is_exiting:
                    losses.append(loss)
                splices, loss = self._tidy()
            if not splices:
                self._sources.clear()
            elif len(self._sources) > 2 * splices:
                self._sources = {rin for rin in self._sources if rin._is_feeding()}
            called_back = bool(self._on_delivered or self._on_control) and bool(self._connections)
            self._dispatcher.keep_owner(bool(splices) or called_back)
        for loss in losses:
            _log.warning("%s", loss)

    def _on_news(self, token: int | None) -> None:
        if token is not None and token != _BUFFERS:
            self._hear_from(token)
            return
        self._take_stock()
        while self._on_control and self._unheard:
            hand_over_messages(self._unheard.popleft(), OUT, lambda: self._on_control)
        for context in self._take_delivered():
            if callback := self._on_delivered:
                run_callback(callback, context)

    def _hear_from(self, token: int) -> None:
        if (connection := self._connections.get(token)) is None:
            return
        link = connection._link
        over = link.is_over
        hand_over_messages(connection, OUT, lambda: self._on_control)
        if not over or self._connections.pop(token, None) is None:
            return
        _log_unsent(connection)
        if link.has_control(OUT):
            self._keep_unheard(connection)
        self._take_stock()

    def _keep_unheard(self, connection: Connection) -> None:
        if len(self._unheard) == _MOST_UNHEARD:
            _log.warning(
                "discarded the control messages of a peer that has left: this ROut has no control "
                "callback, and keeps those of the last %d such peers",
                _MOST_UNHEARD,
            )
        self._unheard.append(connection)
        self._bind(self._dispatcher.mailbox, _BUFFERS)


def _log_unsent(connection: Connection) -> None:
    link = connection._link
    ending = link.ending(OUT)
    if link.unsent:
        _log.warning("%d bytes were not sent: %s", link.unsent, ending)
    elif link.unconfirmed and isinstance(ending, ConnectionLost):
        _log.warning(
            "%d bytes, sent since the last flush, may not all have arrived: %s",
            link.unconfirmed,
            ending,
        )
