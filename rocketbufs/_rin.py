"""`RIn`: the consumer's end of buffers."""

import logging
import threading
from collections.abc import Callable

from rocketbufs._consumer import Consumer
from rocketbufs._control import ControlCallback, check_connection, hand_over_messages
from rocketbufs._segment import Segment
from rocketnet import Closed, Connection, ConnectionLost, Error
from rocketnet._core import (
    ABORTED,
    IN,
    BytesLike,
    Dispatcher,
    Resource,
    Stage,
    check_callback,
    has_buffer_size,
    run_callback,
)

_log = logging.getLogger("rocketbufs")
_ARRIVALS, _CONTROL = range(2)


class RIn(Consumer, Resource):
    """Subscribes to the buffers of the `ROut` at the other end of a connection.

    Iterating yields what `receive` returns, and ends when either side closes cleanly.
    """

    _stage = Stage.RECEIVER

    def __init__(self, connection: Connection) -> None:
        check_connection(connection)
        connection._link.attach(IN)
        self._connection = connection
        self._open(connection._link)
        self._on_data: Callable[[int, Segment], object] | None = None
        self._on_control: ControlCallback | None = None
        self._dispatcher: Dispatcher | None = None
        self._lock = threading.Lock()
        self._mark_open()

    def subscribe(self, bid: int, size: int | None = None, *, timeout: float | None = None) -> None:
        """Receive buffer `bid` into `size` bytes. Returns once the `ROut` has the subscription."""
        config = self._connection._config
        grows = size is None and not has_buffer_size(config)
        self._subscribe(bid, config.buffer_size if size is None else size, grows, timeout)

    def set_data_arrived_cb(self, callback: Callable[[int, Segment], object] | None) -> None:
        """Call `callback(bid, segment)` for each arrival, in place of `receive`."""
        self._check_callback(callback)
        self._on_data = callback
        self._set_gated(callback is not None)
        self._listen()

    def send_control_msg(self, data: BytesLike) -> None:
        """Send up to 4 KiB to the `ROut`. It passes while data is stalled."""
        self._check_open()
        self._connection._link.send_control(IN, data)

    def set_control_msg_cb(self, callback: ControlCallback | None) -> None:
        """Call `callback(connection, data)` for each control message from the `ROut`."""
        self._check_callback(callback)
        self._on_control = callback
        self._listen()

    def close(self) -> None:
        """End every subscription, and the connection unless an `ROut` is on it too."""
        self._close(None)

    def _close(self, timeout: float | None) -> None:
        if self._inherited:
            return
        # It has a timeout only if an exception is why it is closed.
        failed = timeout is not None and self._is_open()
        self._mark_closed()
        self._stop(ABORTED if failed and not self._connection._is_sending else None)
        self._connection._link.detach(IN)
        self._connection._settle()
        if self._dispatcher:
            self._dispatcher.stop()

    def _check_open(self) -> None:
        if not self._is_open():
            raise Closed("the RIn is closed, or belongs to the process that forked this one")

    def _is_feeding(self) -> bool:
        """Whether a splice may still get data from it."""
        return self._is_open() and not self._connection._link.is_over

    def _check_callback(self, callback: object) -> None:
        check_callback(callback)
        self._check_open()

    def _listen(self) -> None:
        with self._lock:
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(self._on_news, "rocketbufs-rin")
            self._dispatcher.keep_owner(bool(self._on_data or self._on_control))
            self._bind(self._dispatcher.mailbox, _ARRIVALS)
            self._connection._link.bind(self._dispatcher.mailbox, IN, _CONTROL)

    def _on_news(self, token: int | None) -> None:
        if token is None or self._dispatcher is None:
            return
        ending = self._connection._link.ending(IN)
        hand_over_messages(self._connection, IN, lambda: self._on_control)
        if not self._hand_over_arrivals(last=ending is not None):
            self._bind(self._dispatcher.mailbox, _ARRIVALS)
        elif ending is not None:
            if isinstance(ending, ConnectionLost) and self._on_data:
                _log.warning("%s", ending)
            self._dispatcher.keep_owner(False)

    def _hand_over_arrivals(self, last: bool) -> bool:
        """Returns whether that was all. A turn is bounded, so that control messages get theirs."""
        turn = 0
        while last or (turn := turn + 1) <= 64:
            callback = self._on_data
            try:
                arrival = self._poll() if callback else None
            except Closed:
                raise
            except Error as error:
                if not self._is_exiting:
                    _log.warning("%s", error)
                continue
            if callback is None or arrival is None:
                return True
            run_callback(callback, *arrival)
            self._pass(arrival[0])
        return False
