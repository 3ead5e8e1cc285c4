"""Results as Markdown tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchmarks.results import NO_RESULTS, Results
from benchmarks.targets import (
    TARGET_HEADINGS,
    THESIS_HEADINGS,
    application_rows,
    cluster_rows,
    log_rows,
    nats_rows,
    operation_rows,
    queue_rows,
    target_rows,
    thesis_rows,
)

_LABELS = {
    "messages_per_second": "msg/s",
    "messages_per_second_warming": "msg/s while warming up",
    "messages_per_second_without": "msg/s without it",
    "megabytes_per_second": "MB/s",
    "broker_cpu_seconds_per_million": "broker CPU, µs/msg",
    "subscriber_cpu_seconds_per_million": "subscriber CPU, µs/msg",
    "worker_cpu_seconds_per_million": "workers' CPU, µs/msg",
    "leader_cpu_seconds_per_million": "leader's CPU, µs/msg",
    "follower_cpu_seconds_per_million": "a follower's CPU, µs/msg",
    "forwarder_cpu_seconds_per_million": "outsider's CPU, µs/msg",
    "leader_bytes_per_message": "bytes that the leader sends for each message",
    "pause_through_leader_ms": "pause through the leader, ms",
    "pause_through_follower_ms": "pause through a follower, ms",
    "longest_pause_ms": "longest pause, ms",
    "relay_cpu_seconds_per_gigabyte": "relay CPU, s/GB",
    "round_trip_p50_us": "p50, µs",
    "round_trip_p99_us": "p99, µs",
    "round_trip_p99.9_us": "p99.9, µs",
    "cost_percent": "cost, %",
    "cost_margin_percent": "margin, %",
    "dropped_percent": "dropped without it, %",
    "share_of_without": "ratio",
    "delay_ms": "mean delay, ms",
    "delay_ms_without": "mean delay without it, ms",
    "share_of_delay": "ratio of delays",
    "large_microseconds": "16 MiB, µs/msg",
    "small_microseconds": "4 KiB, µs/msg",
    "times_small": "ratio",
    "plain_megabytes_per_second": "plain write, MB/s",
    "share_of_plain": "ratio",
    "megabytes_per_sync": "MB per sync",
    "log_megabytes": "size, MB",
    "newest_file_megabytes": "newest file, MB",
    "writing_memory_megabytes": "memory after writing, MB",
    "reading_memory_megabytes": "memory after seeks, MB",
    "kibibytes_per_subscriber": "broker memory each, KiB",
    "broker_cpu_percent": "broker CPU, % of a core",
    "broker_wake_ups_hz": "broker wake-ups/s",
    "idle_client_cpu_percent": "idle client's CPU, % of a core",
    "idle_client_wake_ups_hz": "idle client's wake-ups/s",
    "held_publisher_cpu_percent": "held publisher's CPU, % of a core",
    "held_publisher_wake_ups_hz": "held publisher's wake-ups/s",
    "reach_all_ms": "one message to all, ms",
    "connect_ms": "ms",
    "connect_ms_without": "ms without them",
    "delivery_cpu_us_per_chunk": "delivery server's CPU, µs/chunk",
    "viewer_gigabits_per_second": "to viewers, Gbit/s",
    "ingest_gigabits_per_second": "taken in, Gbit/s",
    "delivery_cpu_percent": "delivery server's CPU, %",
    "latency_mean_us": "mean, µs",
    "latency_p50_us": "p50, µs",
    "latency_p99_us": "p99, µs",
    "finish_ms": "all done, ms",
    "times_ideal": "times the ideal",
    "in_order_times_ideal": "a queue that takes no time, times the ideal",
    "memory_megabytes": "memory, MB",
    "tenfold_memory_megabytes": "memory with ten times as many, MB",
    "restart_ms": "restart, ms",
    "seek_offset_ms": "seek by offset, ms",
    "seek_time_ms": "seek by time, ms",
}
_BYTES_MATTER_FROM = 32 << 10


def report(suites: Mapping[str, Results]) -> str:
    """The targets, the thesis's ratios, and the medians of each suite."""
    targets, sizes, load, flow, logs, operation, applications = (
        suites.get(name, NO_RESULTS)
        for name in ("targets", "sizes", "load", "flow", "logs", "operation", "applications")
    )
    sections = {
        "Against the targets": _table(TARGET_HEADINGS, target_rows(targets, load, flow)),
        "Logs against their targets": _table(TARGET_HEADINGS, log_rows(logs)),
        "Work queues against their targets": _table(
            TARGET_HEADINGS, queue_rows(suites.get("queues", NO_RESULTS))
        ),
        "Operation against its targets": _table(TARGET_HEADINGS, operation_rows(operation)),
        "Applications against their targets": _table(
            TARGET_HEADINGS, application_rows(applications)
        ),
        "A cluster against its targets": _table(
            TARGET_HEADINGS, cluster_rows(suites.get("cluster", NO_RESULTS))
        ),
        "NATS clients against their targets": _table(
            TARGET_HEADINGS, nats_rows(suites.get("nats", NO_RESULTS))
        ),
        "Beside the thesis": _table(THESIS_HEADINGS, thesis_rows(sizes, load, flow)),
    }
    for name, results in suites.items():
        sections[f"Suite: {name}"] = comparison(results, with_cpu=name != "sizes")
    if "logs" in suites:
        sections["Suite: logs"] += "\nrbmq: fdatasync before every acknowledgement."
    if "cluster" in suites:
        sections["Suite: cluster"] += "\nrbmq: fdatasync on each copy before every acknowledgement."
    if "queues" in suites:
        sections["Suite: queues"] += "\nrbmq: fdatasync before a job or an answer is confirmed."
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items())


def comparison(results: Results, with_cpu: bool = True) -> str:
    """One row per figure and one column per system, then RBMQ's ratios to the best peer."""
    systems = list(results.roles)
    ours = results.ours() if results.has_peers() else []
    rows = []
    for cell in results.seconds:
        for figure in _shown(results, cell, with_cpu):
            medians = results.medians(cell, figure)
            values = [medians.get(name) for name in systems]
            values += [results.to_best_peer(name, cell, figure) for name in ours]
            rows.append([f"{cell}: {_LABELS[figure]}", *map(_number, values)])
    headings = ["", *systems, *(f"{name} / best peer" for name in ours)]
    shortest, longest = min(results.seconds.values()), max(results.seconds.values())
    length = f"{shortest:g}" if shortest == longest else f"{shortest:g} to {longest:g}"
    notes = [f"Medians of {results.repeats} runs of {length} s. {results.machine}."]
    notes += [f"{version}." for version in results.versions.values()]
    notes += [
        f"{name} stays on one machine, so it counts as a peer of shared memory alone."
        for name, role in results.roles.items()
        if role == "local peer"
    ]
    return "\n".join([_table(headings, rows), "", *notes])


def _shown(results: Results, cell: str, with_cpu: bool) -> Iterator[str]:
    figures: dict[str, float] = {}
    for run in results.runs:
        if run.cell == cell:
            figures |= run.figures
    hidden = set() if with_cpu else {figure for figure in figures if "cpu" in figure}
    if {"messages_per_second", "megabytes_per_second"} <= figures.keys():
        size = round(figures["megabytes_per_second"] * 1e6 / figures["messages_per_second"])
        hidden.add("megabytes_per_second" if size < _BYTES_MATTER_FROM else "messages_per_second")
    return (figure for figure in _LABELS if figure in figures.keys() - hidden)


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
