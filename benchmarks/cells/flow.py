"""What flow control costs: delivered rates with it on and off, in many short alternating turns."""

import contextlib
import logging
import math
import random
import statistics
import time
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import rbmq
from benchmarks.cells.ours import OurCell
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures, bursts_for, size_name
from rbmq._bench.processes import Report, RunFailed, collect, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import END

_TURN_SECONDS = 0.03
_RESEND_SECONDS = 0.0002
_FLOW_CONTROL = {"on": True, "no": False}  # By topic.


@dataclass(frozen=True)
class FlowControl(OurCell):
    """Both settings share the three processes, so that where those run favours neither."""

    size: int

    @property
    def name(self) -> str:
        return f"flow control, {size_name(self.size)}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        # The first pair warms the buffers up, and the order within a pair alternates.
        pairs = 1 + max(2, round(seconds / _TURN_SECONDS / 2))
        turns = [topic for pair in range(pairs) for topic in ("on", "no")[:: (-1) ** pair]]
        with system.serve(self.size) as server, contextlib.ExitStack() as stack:
            receive = partial(self._receive, system, server.address, turns)
            subscriber = stack.enter_context(worker("subscriber", receive, system.environment))
            collect([subscriber])
            send = partial(self._send, system, server.address, turns)
            publisher = stack.enter_context(worker("publisher", send, system.environment))
            (starts, sent), (ends, received, dropped) = collect(
                [publisher, subscriber], seconds + SECONDS_TO_DRAIN
            )
        for topic, flow_control in _FLOW_CONTROL.items():
            if received[topic] + (0 if flow_control else dropped) != sent[topic]:
                raise RunFailed(
                    f"with flow_control={flow_control}, a subscriber received {received[topic]:,} "
                    f"of {sent[topic]:,} messages; {dropped:,} were dropped without it"
                )
        rates: dict[str, list[float]] = {"on": [], "no": []}
        for topic, start, (count, end) in list(zip(turns, starts, ends, strict=True))[2:]:
            rates[topic].append(count / (end - start))
        logs = [math.log(on / off) for on, off in zip(rates["on"], rates["no"], strict=True)]
        return {
            "messages_per_second": statistics.median(rates["on"]),
            "messages_per_second_without": statistics.median(rates["no"]),
            "cost_percent": 100 * (1 - math.exp(statistics.mean(logs))),
            "cost_margin_percent": 100 * 1.96 * statistics.stdev(logs) / math.sqrt(len(logs)),
            "dropped_percent": 100 * dropped / sent["no"],
        }

    def _send(self, system: Rbmq, address: str, turns: list[str], report: Report) -> None:
        publishers = {
            topic: rbmq.Publisher(address, config=_config(system, topic)) for topic in _FLOW_CONTROL
        }
        receipts = rbmq.Subscriber(address, "receipt", on_slow="block", config=system.config)
        payload, starts, sent = random.randbytes(self.size), [], dict.fromkeys(publishers, 0)
        for turn, topic in enumerate(turns):
            publisher = publishers[topic]
            starts.append(time.monotonic())
            for burst in bursts_for(self.size, _TURN_SECONDS):
                for _ in repeat(None, burst):
                    publisher.publish(topic, payload)
                sent[topic] += burst
            # The mark that ends a turn may be dropped too, so it is repeated until it has arrived.
            while True:
                publisher.publish(topic, _mark(turn))
                publisher.flush()
                sent[topic] += 1
                with contextlib.suppress(TimeoutError):
                    receipts.receive(_RESEND_SECONDS)
                    break
        # Each subscriber has caught up by now, so these find room.
        for topic, publisher in publishers.items():
            publisher.publish(topic, END)
            publisher.close()
        report((starts, sent))

    def _receive(self, system: Rbmq, address: str, turns: list[str], report: Report) -> None:
        logging.disable(logging.WARNING)
        size, copy = self.size, self.size < system.in_place_from
        subscribers = {
            topic: rbmq.Subscriber(address, topic, copy=copy, config=_config(system, topic))
            for topic in _FLOW_CONTROL
        }
        receipts = rbmq.Publisher(address, config=system.config)
        report(None)
        ends, received = [], dict.fromkeys(subscribers, 0)
        for turn, topic in enumerate(turns):
            count = 0
            for message in subscribers[topic]:
                if len(message.data) == size:
                    count += 1
                    continue
                received[topic] += 1
                if message.data == _mark(turn):
                    break
            ends.append((count, time.monotonic()))
            received[topic] += count
            receipts.publish("receipt", END)
        for topic, subscriber in subscribers.items():
            while subscriber.receive().data != END:
                received[topic] += 1
        report((ends, received, subscribers["no"].dropped))


def _config(system: Rbmq, topic: str) -> rbmq.Config:
    return system.config.replace(flow_control=_FLOW_CONTROL[topic])


def _mark(turn: int) -> bytes:
    return turn.to_bytes(3)
