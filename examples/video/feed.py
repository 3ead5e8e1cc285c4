"""Keeps a shelf filled from the dissemination host. The video stays where it arrives."""

import contextlib
import json
import logging
import threading

import rocketbufs as rb
from examples.video.shelf import Shelf, Stream

# For viewers to play what is left of a stream that has ended.
LINGER_SECONDS = 20
_SECONDS_BETWEEN_TRIES = 1

_log = logging.getLogger("delivery")


class Feed:
    """Connects at once, or raises. If it loses the host later, it keeps trying."""

    def __init__(self, shelf: Shelf, address: str, config: rb.Config) -> None:
        self._shelf, self._address, self._config = shelf, address, config
        self._streams: dict[int, Stream] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connect()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._rin.close()

    def _connect(self) -> None:
        rin = self._rin = rb.RIn(rb.Connection(self._address, config=self._config))
        rin.set_control_msg_cb(lambda _, news: self._hear(rin, **json.loads(news)))

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._take_chunks()
            except rb.Error as error:
                _log.warning("%s", error)
            self._rin.close()
            for stream in list(self._streams.values()):
                stream.ended = True
                self._forget_later(stream)
            while not self._closed.wait(_SECONDS_BETWEEN_TRIES):
                with contextlib.suppress(rb.ConnectionLost, TimeoutError):
                    self._connect()
                    break
        self._rin.close()

    def _take_chunks(self) -> None:
        for bid, segment in self._rin:
            if (stream := self._streams.get(bid)) is None:
                continue
            if len(segment):
                self._shelf.add(stream, segment)
            else:
                stream.ended = True

    def _hear(self, rin: rb.RIn, event: str, name: str, bid: int, size: int) -> None:
        if event == "start":
            with self._lock:
                self._shelf.streams[name] = self._streams[bid] = Stream(name, bid)
            with contextlib.suppress(rb.Closed, rb.ConnectionLost):
                rin.subscribe(bid, size)
        elif stream := self._streams.get(bid):
            # This news can overtake the last chunks. The empty segment comes after them.
            self._forget_later(stream)

    def _forget_later(self, stream: Stream) -> None:
        timer = threading.Timer(LINGER_SECONDS, self._forget, [stream])
        timer.daemon = True
        timer.start()

    def _forget(self, stream: Stream) -> None:
        with self._lock:
            if self._shelf.streams.get(stream.name) is stream:
                del self._shelf.streams[stream.name]
            if self._streams.get(stream.id) is not stream:
                return
            del self._streams[stream.id]
        # A stream that ended before we subscribed has left the subscription waiting.
        with contextlib.suppress(rb.Error):
            self._rin.unsubscribe(stream.id)
