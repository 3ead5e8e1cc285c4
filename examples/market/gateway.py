"""Takes XDP packets from two redundant UDP channels, and publishes each message by symbol."""

import contextlib
import logging
import select
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import rbmq
from examples.market import xdp
from examples.market.sequencer import Sequencer

# Published last. Its time lies after every other, which closes the last bars.
CLOSE_TOPIC = "close.xdp"
CLOSE = xdp.MESSAGE.pack(xdp.MESSAGE.size, 0, 0, 2**32 - 1, 0, 0)
_RECEIVE_BUFFER = 16 << 20  # or as much of it as net.core.rmem_max allows
_TURN = 32

_log = logging.getLogger("gateway")


@dataclass
class Counts:
    datagrams: int = 0
    malformed: int = 0
    duplicates: int = 0
    gaps: int = 0
    missing_packets: int = 0
    messages: int = 0


def open_channel(port: int = 0) -> socket.socket:
    channel = socket.socket(type=socket.SOCK_DGRAM)
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER)
    channel.bind(("127.0.0.1", port))
    return channel


class Gateway:
    """Serves one session. Each gap is logged, and published on `gaps.<service>`."""

    def __init__(self, publisher: rbmq.Publisher, patience: float = 0.25) -> None:
        self.counts = Counts()
        self._publisher = publisher
        self._patience = patience
        self._services: dict[int, Sequencer] = {}

    def serve(self, channels: Sequence[socket.socket], go_on: Callable[[], bool]) -> None:
        """Until `go_on` says no. It is asked after each turn, and ten times a second if idle."""
        while go_on():
            readable, _, _ = select.select(channels, [], [], min(0.1, self._patience))
            now = time.monotonic()
            for channel in readable:
                index = channels.index(channel)
                with contextlib.suppress(BlockingIOError):
                    for _ in range(_TURN):
                        # One byte more than a packet may have shows a datagram that is too long.
                        self.take(index, channel.recv(xdp.MAX_PACKET + 1, socket.MSG_DONTWAIT), now)
            self.expire(now)
        self.finish()

    def take(self, channel: int, datagram: bytes, now: float) -> None:
        self.counts.datagrams += 1
        try:
            service, number = xdp.identify(datagram)
            sequencer = self._services.get(service)
            if sequencer and not sequencer.is_new(number):
                self.counts.duplicates += 1
            else:
                packet = xdp.unpack(datagram)
                sequencer = sequencer or self._add(service)
                sequencer.take(packet, now)
        except xdp.Malformed as error:
            self.counts.malformed += 1
            _log.debug("channel %d: %s", channel, error)
        else:
            sequencer.note(channel, number, now)

    def expire(self, now: float) -> None:
        for sequencer in self._services.values():
            if sequencer.deadline <= now:
                sequencer.skip_gap(now)

    def finish(self) -> None:
        for sequencer in self._services.values():
            sequencer.finish()
        self._publisher.publish(CLOSE_TOPIC, CLOSE)
        self._publisher.flush()

    def _add(self, service: int) -> Sequencer:
        report = partial(self._report_gap, service)
        return self._services.setdefault(service, Sequencer(self._publish, report, self._patience))

    def _publish(self, packet: xdp.Packet) -> None:
        self._publisher.publish_batch(packet.messages)
        self.counts.messages += len(packet.messages)

    def _report_gap(self, service: int, numbers: range) -> None:
        self.counts.gaps += 1
        self.counts.missing_packets += len(numbers)
        _log.warning("gap in service %d: %d from packet %d", service, len(numbers), numbers[0])
        self._publisher.publish(f"gaps.{service}", b"", {"first": numbers[0], "last": numbers[-1]})
