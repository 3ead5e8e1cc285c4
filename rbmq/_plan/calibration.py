"""Measures the unit costs of this machine, with short floods that no workload changes."""

import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from rbmq._bench.cells import Throughput
from rbmq._bench.disk import check_disk
from rbmq._bench.loaded import LOG_SIZE, LoadedRbmq
from rbmq._bench.processes import RunFailed, forking_workers
from rbmq._bench.runs import medians, run_plan
from rbmq._bench.samples import Event, sample_events, sample_filters
from rbmq._filter import Compiled, compile_filter
from rbmq._filter.matcher import Matcher
from rbmq._plan.costs import (
    HEADER_BYTES,
    LARGE_INDEX,
    Costs,
    FilterCosts,
    IndexCosts,
    LiveCosts,
    LogCosts,
    at,
)
from rocketbufs import Config

_REPEATS = 3
_SECONDS_PER_FLOOD = 0.25
_SIZES = (16, 512, 16 << 10, 256 << 10)
_STORED_SIZES = (16, 64 << 10)
_FAN_OUT = 4
_BROKER_MATCHES, _SLICE_MATCHES = 24, 64
_FEW_ACCOUNTS, _MANY_ACCOUNTS = 50, LARGE_INDEX // _SLICE_MATCHES
_UNINDEXED = 200
_EVENTS = 2000
_LEAST_COST = 1e-9


class Flood(NamedTuple):
    size: int
    subscribers: int
    is_stored: bool = False
    matches: int = 0


class Times(NamedTuple):
    """The seconds of one message in a flood: by the clock, and of each process's CPU."""

    clock: float
    publisher: float
    broker: float
    subscriber: float


Timings: TypeAlias = Mapping[Flood, Times]

_LIVE = [Flood(size, subscribers) for size in _SIZES for subscribers in (1, _FAN_OUT)]
_STORED = [Flood(size, 0, is_stored=True) for size in _STORED_SIZES]
_FILTERED = [Flood(_SIZES[0], 1, matches=matches) for matches in (1, _BROKER_MATCHES)]


def measure(
    config: Config, disk: Path | None, has_filters: bool, progress: Callable[[str], None]
) -> Costs:
    """A log is measured in a temporary folder in `disk`, if that is given."""
    if disk:
        check_disk(disk)
        if shutil.disk_usage(disk).free < 2 * LOG_SIZE:
            raise RunFailed(f"{disk} has less than 1 GiB free; make room, or choose with --disk")
    progress("measuring this machine, which takes 10 to 20 seconds")
    timings = _time_floods(config, _LIVE + _STORED * bool(disk) + _FILTERED * has_filters, disk)
    cores = len(os.sched_getaffinity(0))
    live = live_costs(timings, cores)
    log = log_costs(timings, live, shutil.disk_usage(disk).total) if disk else None
    filters = filter_costs(timings, live, _time_matcher()) if has_filters else None
    return Costs(config.transport, cores, live, log, filters)


def _time_floods(config: Config, floods: list[Flood], disk: Path | None) -> Timings:
    config = config.replace(broker={"max_message_size": max(_SIZES)})
    plan = []
    for flood in floods:
        system = LoadedRbmq(
            "stored" if flood.is_stored else "filtered" if flood.matches else "live",
            config,
            disk=disk if flood.is_stored else None,
            accounts=_FEW_ACCOUNTS if flood.matches else 0,
            matches=flood.matches,
        )
        plan.append((Throughput(flood.size, flood.subscribers), system, _SECONDS_PER_FLOOD))
    with forking_workers():
        runs = run_plan(plan * _REPEATS, lambda _line: None)
    timings = {}
    for number, flood in enumerate(floods):
        figures = medians(runs[number :: len(floods)])
        cpu = (figures.get(f"{role}_cpu_seconds_per_million", 0) for role in Times._fields[1:])
        timings[flood] = Times(1 / figures["messages_per_second"], *(each / 1e6 for each in cpu))
    return timings


def live_costs(timings: Timings, cores: int) -> LiveCosts:
    costs = LiveCosts({}, {}, {}, {}, {})
    for size in _SIZES:
        one, many = timings[Flood(size, 1)], timings[Flood(size, _FAN_OUT)]
        costs.publisher[size] = (one.publisher + many.publisher) / 2
        costs.subscriber[size] = (one.subscriber + many.subscriber) / 2
        costs.delivery[size] = _rise(one.broker, many.broker) / (_FAN_OUT - 1)
        # Taking a message in costs something, and no less than for a smaller one.
        least = max(costs.intake.values(), default=_LEAST_COST)
        costs.intake[size] = max(least, one.broker - costs.delivery[size])
        costs.efficiency[size] = (
            _efficiency(one, 1, cores) + _efficiency(many, _FAN_OUT, cores)
        ) / 2
    return costs


def _efficiency(times: Times, subscribers: int, cores: int) -> float:
    """The time that a flood would take if no process waited needlessly, over the time it took."""
    total = times.publisher + times.broker + times.subscriber * subscribers
    return min(1, max(total / cores, times.publisher, times.broker, times.subscriber) / times.clock)


def log_costs(timings: Timings, live: LiveCosts, disk_bytes: int) -> LogCosts:
    stored = {flood.size: timings[flood] for flood in _STORED}
    return LogCosts(
        cpu={size: _rise(at(live.intake, size), times.broker) for size, times in stored.items()},
        disk={size: times.clock for size, times in stored.items()},
        disk_bytes=disk_bytes,
    )


def filter_costs(timings: Timings, live: LiveCosts, matcher: IndexCosts) -> FilterCosts:
    """A broker takes long to be given many filters, so their number's cost is the matcher's."""
    one, many = (timings[flood] for flood in _FILTERED)
    size = _SIZES[0] + HEADER_BYTES
    match = _rise(one.broker, many.broker) / (_BROKER_MATCHES - 1)
    event = _rise(at(live.intake, size) + at(live.delivery, size) + match, one.broker)
    return FilterCosts(
        publisher=_rise(at(live.publisher, size), one.publisher),
        subscriber=_rise(at(live.subscriber, size), one.subscriber),
        broker=IndexCosts(event, match, matcher.subscription, matcher.unindexed),
        slice=matcher,
    )


def _time_matcher() -> IndexCosts:
    """Each index differs from an earlier one in one way, whose cost is the difference in time."""
    filters = [compile_filter(where) for where in sample_filters(_MANY_ACCOUNTS, 1)]
    scanned = [compile_filter(f"account LIKE '%x{number}'") for number in range(_UNINDEXED)]
    few, events = filters[:_FEW_ACCOUNTS], sample_events(_FEW_ACCOUNTS)
    plain = _time_events(few, events)
    matching = _time_events(few * _SLICE_MATCHES, events)
    large = _time_events(filters * _SLICE_MATCHES, sample_events(_MANY_ACCOUNTS))
    match = _rise(plain, matching) / (_SLICE_MATCHES - 1)
    more_filters = (_MANY_ACCOUNTS - _FEW_ACCOUNTS) * _SLICE_MATCHES
    return IndexCosts(
        event=_rise(match, plain),
        match=match,
        subscription=_rise(matching, large) / _SLICE_MATCHES / more_filters,
        unindexed=_rise(plain, _time_events(few + scanned, events)) / _UNINDEXED,
    )


def _time_events(filters: list[Compiled], events: list[Event]) -> float:
    matcher = Matcher()
    for each in filters:
        matcher.add(each)
    times = []
    for _ in range(_REPEATS):
        start = time.thread_time()
        for event in islice(cycle(events), _EVENTS):
            matcher.match(event)
        times.append((time.thread_time() - start) / _EVENTS)
    return statistics.median(times)


def _rise(before: float, after: float) -> float:
    """Noise can make more work seem to take less time."""
    return max(0.0, after - before)
