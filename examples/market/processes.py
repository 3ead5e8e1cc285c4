"""The gateway and the subscribers of the demo, each a plain Python process."""

import contextlib
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from ctypes import c_int64
from multiprocessing.connection import Connection
from typing import Any

import rbmq
from examples.market import xdp
from examples.market.gateway import CLOSE_TOPIC, Gateway, open_channel

# On a machine that Spark keeps busy, the replay itself can pause between a packet's two copies.
_PATIENCE = 5
_SECONDS_TO_ANSWER = 120


def run_gateway(
    parent: Connection, address: str, config: rbmq.Config, datagrams: int, read: c_int64
) -> None:
    """Says its ports, keeps `read` up to date, and says its counts after that many datagrams."""
    with (
        open_channel() as a,
        open_channel() as b,
        rbmq.Publisher(address, name="gateway", config=config) as publisher,
    ):
        gateway = Gateway(publisher, _PATIENCE)

        def go_on() -> bool:
            read.value = gateway.counts.datagrams
            return read.value < datagrams

        parent.send([channel.getsockname()[1] for channel in (a, b)])
        gateway.serve([a, b], go_on)
    parent.send(gateway.counts)


def run_subscriber(parent: Connection, address: str, config: rbmq.Config, pattern: str) -> None:
    """Says when it is live, and at the close its totals and the packets reported lost."""
    count = volume = 0
    lost: set[tuple[int, int]] = set()
    patterns = (pattern, "gaps.*", CLOSE_TOPIC)
    with rbmq.Subscriber(address, *patterns, name=pattern, config=config) as subscriber:
        parent.send(None)
        for message in subscriber:
            if message.topic.startswith("xdp."):
                count += 1
                volume += xdp.MESSAGE.unpack_from(message.data)[-1]
            elif message.topic == CLOSE_TOPIC:
                break
            else:
                service = int(message.topic.removeprefix("gaps."))
                first, last = (int(message.headers[end]) for end in ("first", "last"))
                lost.update((service, number) for number in range(first, last + 1))
    parent.send(((count, volume), lost))


def _child(job: Callable[..., None], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    job(*arguments)


@contextlib.contextmanager
def started(job: Callable[..., None], *arguments: object) -> Iterator[Callable[[], Any]]:
    """Runs `job(pipe, *arguments)`, and gives a function that waits for what it says next."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_child, args=(job, theirs, *arguments), daemon=True
    )
    with theirs:
        process.start()

    def answer() -> Any:
        with contextlib.suppress(EOFError):
            if ours.poll(_SECONDS_TO_ANSWER):
                return ours.recv()
        raise ChildProcessError(f"{job.__name__} ended, or hangs")

    try:
        yield answer
    finally:
        process.terminate()
        process.join()
