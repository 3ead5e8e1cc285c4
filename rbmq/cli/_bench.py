"""`rbmq bench`"""

from typing import Annotated, Any

import msgspec
import typer

from rbmq.cli._terminal import printable, say, write
from rocketbufs import Config
from rocketnet._core import UsageError, resolve_config, values

_REPEATS = 3
_SECONDS_PER_RUN = 0.5
_COLUMNS = {
    "messages_per_second": ("msg/s", ",.0f"),
    "megabytes_per_second": ("MB/s", ",.1f"),
    "round_trip_p50_us": ("round trip\np50, us", ",.0f"),
    "round_trip_p99_us": ("round trip\np99, us", ",.0f"),
    "broker_cpu_seconds_per_million": ("broker CPU,\ns per million", ",.3f"),
}


def bench(
    config: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A TOML file to measure. Repeat it to compare."),
    ] = None,
    size: Annotated[
        str, typer.Option(metavar="N", help="The payload: bytes, or a size such as 32KiB.")
    ] = "32",
    subscribers: Annotated[
        int, typer.Option(metavar="K", min=1, help="Each one receives every message.")
    ] = 1,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object per config.")] = False,
) -> None:
    """Measure throughput, round trip and broker CPU here.

    It starts a broker, a publisher and subscribers of its own, as separate processes: on
    loopback, or for RDMA on a device's address.
    """
    # The other subcommands start faster without these.
    from rbmq._bench.cells import RoundTrip, Throughput
    from rbmq._bench.processes import forking_workers
    from rbmq._bench.rbmq_system import Rbmq
    from rbmq._bench.runs import medians, run_interleaved

    payload_size = _payload_size(size)
    systems = [Rbmq(path, own_config(path)) for path in dict.fromkeys(config or [])]
    systems = systems or [Rbmq("default", own_config(None))]
    cells = (Throughput(payload_size, subscribers), RoundTrip(payload_size))
    with forking_workers():
        runs = run_interleaved(systems, cells, _REPEATS, _SECONDS_PER_RUN, say)
    rows = []
    for system in systems:
        figures = medians(run for run in runs if run.system == system.name)
        row = {"config": system.name, "size": payload_size, "subscribers": subscribers}
        rows.append(row | {key: figures[key] for key in _COLUMNS})
    if json:
        write(msgspec.json.Encoder().encode_lines(rows))
    else:
        _print_table(rows)


def own_config(path: str | None) -> Config:
    """The file may be that of a running broker, whose disk, ports and cluster are not ours."""
    unshared: dict[str, object] = {"logs": {}, "users": {}}
    unshared |= {"data_dir": None, "metrics": None, "nats": None}
    return resolve_config(path).replace(broker=unshared, cluster={"etcd": []})


def _payload_size(text: str) -> int:
    try:
        size = values.parse_size(text)
    except ValueError as error:
        raise UsageError(f"--size: {error}") from None
    if not 1 <= size <= 1 << 30:
        raise UsageError(f"--size: must be from 1 byte to 1GiB, not {text!r}")
    return size


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rbmq._bench.table import print_table

    print_table(
        ["config", *(heading for heading, _ in _COLUMNS.values())],
        [
            [printable(row["config"])]
            + [format(row[key], form) for key, (_, form) in _COLUMNS.items()]
            for row in rows
        ],
    )
