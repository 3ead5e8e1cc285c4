"""`rbmq plan`"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import typer

from rbmq._plan.costs import Costs
from rbmq._plan.workload import Workload
from rbmq._wire.log_settings import MOST_COPIES
from rbmq.broker._settings import settings_of
from rbmq.cli import _quantities as quantities
from rbmq.cli._bench import own_config
from rbmq.cli._listing import print_objects
from rbmq.cli._options import ConfigOption
from rbmq.cli._terminal import say
from rocketbufs import Config
from rocketnet._core import TRANSPORTS, UsageError, quote, values

_Text: TypeAlias = str | None

# /tmp is in memory on many systems, and this is not.
_DEFAULT_DISK = Path("/var/tmp")
_MOST_COSTS_BYTES = 1 << 20


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def plan(
    rate: Annotated[
        str, _option("RATE", "Of all publishers: messages, as in 50k/s, or bytes.", "--rate")
    ],
    size: Annotated[str, _option("N", "The payload: bytes, or a size such as 32KiB.")],
    publishers: Annotated[str, _option("N", "How many processes publish.")] = "1",
    subscribers: Annotated[str, _option("N", "How many processes subscribe.")] = "1",
    fan_out: Annotated[
        _Text, _option("N", "How many of them get a message. Default: all, up to --matches.")
    ] = None,
    subscriptions: Annotated[str, _option("N", "How many filters they have together.")] = "0",
    matches: Annotated[
        _Text, _option("N", "How many filters a message passes, on average.")
    ] = None,
    unindexed: Annotated[_Text, _option("N", "How many filters the index cannot use.")] = None,
    log: Annotated[bool, typer.Option("--log", help="A log stores every message.")] = False,
    copies: Annotated[_Text, _option("N", "How many brokers store each. Default: 1.")] = None,
    retention: Annotated[_Text, _option("DURATION", "How long the log keeps each: 7d.")] = None,
    disk: Annotated[
        Path | None, _option("FOLDER", f"Measure the disk that it is on. Default: {_DEFAULT_DISK}.")
    ] = None,
    network: Annotated[str, _option("SPEED", "The link of each broker's machine.")] = "10Gbit/s",
    transport: Annotated[_Text, _option("NAME", "tcp, shm or rdma. Default: the config's.")] = None,
    headroom: Annotated[str, _option("SHARE", "How much of each resource stays free.")] = "25%",
    costs: Annotated[
        Path | None, _option("FILE", "Measure nothing, and use the costs that --json printed.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    config: ConfigOption = None,
) -> None:
    """Work out the brokers, shards and slices that a workload needs.

    It measures this machine for 10 to 20 seconds, with a broker and clients of its own, and names
    the limit that the workload meets first.
    """
    # The other subcommands start faster without these.
    from rbmq._plan.calibration import measure
    from rbmq._plan.model import plan_for
    from rbmq.cli._plan_report import print_plan

    settings = own_config(config)
    if transport is not None:
        transport = _read("--transport", transport, values.one_of(TRANSPORTS))
        settings = settings.replace(transport=transport)
    _needs("--log", log, copies=copies, retention=retention, disk=disk)
    payload = _payload_size(size, settings)
    workload = Workload(
        rate=_read("--rate", rate, partial(_rate, payload)),
        size=payload,
        publishers=_read("--publishers", publishers, values.within(quantities.count, 1, "1G")),
        copies=_read("--copies", copies, values.within(quantities.count, 1, MOST_COPIES), int(log)),
        retention=_read("--retention", retention, values.within(values.duration, "10ms", "36500d")),
        network=_read(
            "--network", network, values.within(quantities.link_speed, "1Mbit/s", "100Tbit/s")
        ),
        max_connections=settings_of(settings).max_connections,
        headroom=_read("--headroom", headroom, values.within(quantities.share, "0%", "99%")),
        **_audience(subscribers, fan_out, subscriptions, matches, unindexed),
    )
    if costs:
        if disk:
            raise UsageError("--costs has a disk's costs already; give it or --disk, not both")
        unit_costs = _read_costs(costs, workload, transport)
        _check_transport(unit_costs.transport, workload)
    else:
        _check_transport(settings.transport, workload)
        folder = (disk or _DEFAULT_DISK) if log else None
        unit_costs = measure(settings, folder, bool(workload.subscriptions), say)
    result = plan_for(workload, unit_costs)
    if json:
        parts = msgspec.structs.asdict(result)
        print_objects([{"workload": workload, **parts, "costs": unit_costs}])
    else:
        print_plan(result, workload, unit_costs)


def _read(option: str, text: _Text, read: Callable[[str], Any], default: float = 0) -> Any:
    try:
        return default if text is None else read(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def _needs(option: str, is_given: bool, **dependants: object) -> None:
    for name, value in dependants.items():
        if value is not None and not is_given:
            raise UsageError(f"--{name} means nothing without {option}; add {option}")


def _payload_size(text: str, settings: Config) -> int:
    size: int = _read("--size", text, values.within(values.parse_size, "1B", "1GiB"))
    if size > (most := settings_of(settings).max_message_size):
        raise UsageError(
            f"--size: a broker takes at most {most:,} bytes; raise broker.max_message_size"
        )
    return size


def _rate(size: int, text: str) -> float:
    if not 0 < (rate := quantities.message_rate(text, size)) <= 1e12:
        raise ValueError(f"must be above 0 and at most 1000G messages a second, not {quote(text)}")
    return rate


def _audience(
    subscribers: str, fan_out: _Text, subscriptions: str, matches: _Text, unindexed: _Text
) -> dict[str, Any]:
    """The fields of a workload that say who receives what."""
    processes = _read("--subscribers", subscribers, values.within(quantities.count, 0, "1G"))
    filters = _read("--subscriptions", subscriptions, values.within(quantities.count, 0, "1000G"))
    _needs("--subscriptions", bool(filters), matches=matches, unindexed=unindexed)
    if filters and matches is None:
        raise UsageError("say with --matches how many of the subscriptions a message passes")
    if filters and not processes:
        raise UsageError("--subscriptions belong to subscribers, but --subscribers is 0")
    passed = _read("--matches", matches, values.within(quantities.number, 0, filters))
    default = min(processes, passed) if filters else processes
    return {
        "subscribers": processes,
        "fan_out": _read(
            "--fan-out", fan_out, values.within(quantities.number, 0, processes), default
        ),
        "subscriptions": filters,
        "matches": passed,
        "unindexed": _read("--unindexed", unindexed, values.within(quantities.count, 0, filters)),
    }


def _check_transport(transport: str, workload: Workload) -> None:
    if transport == "shm" and workload.copies > 1:
        raise UsageError("--copies: shared memory reaches no other machine; plan for tcp or rdma")


class _Saved(msgspec.Struct):
    costs: Costs


def _read_costs(path: Path, workload: Workload, transport: _Text) -> Costs:
    try:
        with path.open("rb") as file:
            saved = json.loads(file.read(_MOST_COSTS_BYTES))
        costs = msgspec.convert(saved, _Saved, str_keys=True).costs
    except OSError as error:
        raise UsageError(f"--costs: cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--costs: {path} is not what `plan --json` prints: {error}") from None
    for option, is_lacking in {
        "--log": workload.copies and not costs.log,
        "--subscriptions": workload.subscriptions and not costs.filters,
        f"--transport {transport}": transport not in (None, costs.transport),
    }.items():
        if is_lacking:
            raise UsageError(f"--costs: {path} was measured without {option}; measure with it")
    return costs
