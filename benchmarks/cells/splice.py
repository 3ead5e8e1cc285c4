"""`ROut.splice` against a relay that receives and writes in Python."""

import contextlib
import logging
import random
import signal
import time
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import rocketbufs as rb
from benchmarks.cells.ours import OurCell
from rbmq._bench.address import own_address
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures, bursts_for, check_count, size_name
from rbmq._bench.processes import Report, collect, cpu_seconds, worker
from rbmq._bench.rbmq_system import Rbmq

_BID = 1
_LAST = b"."


@dataclass(frozen=True)
class Forwarding(OurCell):
    """A source, a relay and a sink, in three processes."""

    size: int
    spliced: bool

    @property
    def name(self) -> str:
        return f"{'splice' if self.spliced else 'copying relay'}, {size_name(self.size)}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        config, variables = system.config, system.environment
        with contextlib.ExitStack() as stack:
            relay = stack.enter_context(worker("relay", partial(self._relay, config), variables))
            (address,) = collect([relay])
            drain = partial(self._sink, config, address)
            collect([sink := stack.enter_context(worker("sink", drain, variables))])
            cpu_before = cpu_seconds(relay.pid)
            flood = partial(self._source, config, address, seconds)
            source = stack.enter_context(worker("source", flood, variables))
            (sent, start), (received, end) = collect([source, sink], seconds + SECONDS_TO_DRAIN)
            cpu = cpu_seconds(relay.pid) - cpu_before
        check_count(received, sent)
        return {
            "megabytes_per_second": sent * self.size / (end - start) / 1e6,
            "relay_cpu_seconds_per_gigabyte": cpu / (sent * self.size) * 1e9,
        }

    def _relay(self, config: rb.Config, report: Report) -> None:
        with rb.Listener(own_address(config), config=config) as listener:
            report(listener.address)
            out = rb.ROut(listener.accept())
            rin = rb.RIn(listener.accept())
            rin.subscribe(_BID)
            if self.spliced:
                # Every run ends by killing the source, which a splice would warn of.
                logging.getLogger("rocketbufs").setLevel(logging.ERROR)
                out.splice(rin, _BID)
                signal.pause()
            out.create_buffer(_BID)
            while True:
                _, segment = rin.receive()
                out.write(_BID, segment)
                rin.data_consumed(_BID, len(segment))

    def _sink(self, config: rb.Config, address: str, report: Report) -> None:
        with rb.RIn(rb.Connection(address, config=config)) as rin:
            rin.subscribe(_BID)
            report(None)
            size, count = self.size, 0
            while len(rin.receive()[1]) == size:
                rin.data_consumed(_BID, size)
                count += 1
            report((count, time.monotonic()))
            signal.pause()

    def _source(self, config: rb.Config, address: str, seconds: float, report: Report) -> None:
        with rb.ROut(rb.Connection(address, config=config)) as out:
            out.create_buffer(_BID)
            out.wait_for_subscribers(_BID)
            payload, sent, start = random.randbytes(self.size), 0, time.monotonic()
            for burst in bursts_for(self.size, seconds):
                for _ in repeat(None, burst):
                    out.write(_BID, payload)
                sent += burst
            out.write(_BID, _LAST)
            report((sent, start))
            signal.pause()
