"""One `ROut` for all delivery servers, with one buffer for each stream."""

import contextlib
import itertools
import json
import logging
import secrets
import threading
from collections.abc import Iterator
from typing import NamedTuple, Self

import rocketbufs as rb
from examples.video import wire

MAX_STREAMS = 1000

_log = logging.getLogger("host")


class Refused(ValueError):
    """A stream or a chunk that the host does not take."""


class Stream(NamedTuple):
    name: str
    bid: int
    max_chunk: int

    @property
    def buffer_size(self) -> int:
        return wire.KEPT_CHUNKS * (wire.CHUNK.size + self.max_chunk)


class Disseminator:
    """Control messages tell delivery servers which streams there are, and they subscribe."""

    def __init__(self, address: str, config: rb.Config) -> None:
        self._listener = rb.Listener(address, config=config)
        self.address = self._listener.address
        self.out = rb.ROut()
        self._lock = threading.Lock()
        self._servers: set[rb.Connection] = set()
        self._streams: dict[str, Stream] = {}
        # Ids appear in URLs, which browsers cache, so a restart must not repeat them.
        self._bids = itertools.count(secrets.randbits(31))
        self._listener.set_conn_cb(self._welcome)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()
        with contextlib.suppress(TimeoutError):
            self.out.close(timeout=5)

    @contextlib.contextmanager
    def stream(self, name: str, max_chunk: int) -> Iterator[Stream]:
        """The stream is live for the length of the block."""
        if not wire.NAME.fullmatch(name):
            raise Refused("a stream's name is 1 to 64 ASCII letters, digits, _ and -")
        if not 0 < max_chunk <= wire.MAX_CHUNK:
            raise Refused(f"chunks of {max_chunk} bytes; the limit is {wire.MAX_CHUNK}")
        with self._lock:
            if name in self._streams:
                raise Refused(f"the stream {name} is live already")
            if len(self._streams) >= MAX_STREAMS:
                raise Refused(f"the host has {MAX_STREAMS} streams already")
            stream = Stream(name, next(self._bids), max_chunk)
            self.out.create_buffer(stream.bid, stream.buffer_size, flow_control=False)
            self._streams[name] = stream
            self._tell(self._servers, "start", stream)
        try:
            yield stream
        finally:
            with self._lock, contextlib.suppress(rb.Closed):
                del self._streams[name]
                self.out.close_buffer(stream.bid)
                self._tell(self._servers, "end", stream)

    @contextlib.contextmanager
    def chunk(self, stream: Stream, number: int, size: int, ms: int) -> Iterator[memoryview]:
        """Room for the video, in the output buffer. It is delivered unless the block fails."""
        if not 0 < size <= stream.max_chunk:
            raise Refused(f"a chunk of {size} bytes, where at most {stream.max_chunk} were agreed")
        segment = self.out.get_output_segment(stream.bid, wire.CHUNK.size + size)
        segment[: wire.CHUNK.size] = wire.CHUNK.pack(number, ms)
        yield segment[wire.CHUNK.size :]
        self.out.deliver(segment)

    def _welcome(self, server: rb.Connection) -> None:
        with self._lock:
            self.out.add_conn(server)
            self._servers.add(server)
            for stream in self._streams.values():
                self._tell({server}, "start", stream)

    def _tell(self, servers: set[rb.Connection], event: str, stream: Stream) -> None:
        news = {"event": event, "name": stream.name, "bid": stream.bid, "size": stream.buffer_size}
        for server in list(servers):
            try:
                self.out.send_control_msg(json.dumps(news).encode(), to=server)
            except (rb.Closed, rb.ConnectionLost, rb.BufferFull) as error:
                # One that has missed any news has to connect again, and then hears it all.
                _log.info("dropping the delivery server %s: %s", server.peer, error)
                self._servers.discard(server)
                server.close()
