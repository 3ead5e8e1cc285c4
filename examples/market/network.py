"""Replays a session over two UDP channels, which lose and damage some of it."""

import random
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from examples.market.synthetic import REPLAY_RATE, Sent

_LOST_ON_BOTH, _LOST_ON_ONE, _DAMAGED = 2e-5, 2e-3, 2e-4
_B_BEHIND = 3
# UDP has no flow control. A receive buffer of Linux's default size holds this many datagrams.
_MOST_UNREAD = 128


class Passage(NamedTuple):
    """A packet, and what each channel makes of it."""

    sent: Sent
    copies: tuple[bytes | None, bytes | None]

    @property
    def arrives(self) -> bool:
        return self.sent.datagram in self.copies


def transmit(session: Iterable[Sent], seed: int, faults: float = 1) -> Iterator[Passage]:
    """`faults` multiplies the chances. The empty packets at the end always arrive."""
    chance = random.Random(seed)

    def copy_of(datagram: bytes) -> bytes | None:
        if chance.random() < _DAMAGED * faults:
            return datagram[: chance.randrange(len(datagram))]
        return None if chance.random() < _LOST_ON_ONE * faults else datagram

    for sent in session:
        if not sent.quotes:
            yield Passage(sent, (sent.datagram, sent.datagram))
        elif chance.random() < _LOST_ON_BOTH * faults:
            yield Passage(sent, (None, None))
        else:
            yield Passage(sent, (copy_of(sent.datagram), copy_of(sent.datagram)))


def in_turn(passages: Sequence[Passage]) -> Iterator[tuple[int, int, bytes]]:
    """Each datagram, after its step and its channel. B runs a little behind A."""
    for step in range(len(passages) + _B_BEHIND):
        for channel, index in enumerate((step, step - _B_BEHIND)):
            if 0 <= index < len(passages) and (copy := passages[index].copies[channel]) is not None:
                yield step, channel, copy


def replay(passages: Sequence[Passage], ports: Sequence[int], read: Callable[[], int]) -> float:
    """At the study's rate, unless the receiver has `read` too few. Returns the time it took."""
    start = time.monotonic()
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for count, (step, channel, datagram) in enumerate(in_turn(passages)):
            while time.monotonic() < start + step / REPLAY_RATE or count - read() >= _MOST_UNREAD:
                time.sleep(0.0005)
            sender.sendto(datagram, ("127.0.0.1", ports[channel]))
    return time.monotonic() - start
