"""Results as PNG plots."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from benchmarks import suites
from benchmarks.cells.flow import FlowControl
from benchmarks.cells.growth import Growth
from benchmarks.cells.splice import Forwarding
from benchmarks.results import Results
from rbmq._bench.cells import PERCENTILES, Cell, Throughput, size_name

_RATE, _BYTES = "messages_per_second", "megabytes_per_second"
# By role or name. The colours are Okabe and Ito's or Tol's, made for colour-blind readers.
_STYLES = {
    "tcp": ("RBMQ, TCP", "#0072B2", "o"),
    "shm": ("RBMQ, shared memory", "#56B4E9", "s"),
    "rdma": ("RBMQ, RDMA", "#000000", "*"),
    "aio": ("RBMQ, asyncio", "#332288", "h"),
    "zeromq": ("ZeroMQ", "#E69F00", "^"),
    "redis": ("Redis", "#D55E00", "v"),
    "nats": ("NATS", "#009E73", "D"),
    "rabbitmq": ("RabbitMQ", "#CC79A7", "P"),
    "zenoh": ("Zenoh", "#882255", "<"),
    "iceoryx2": ("iceoryx2", "#999933", ">"),
    "relay": ("Bare C relay", "#999999", "x"),
}


def draw(suite: str, results: Results, folder: Path) -> None:
    """Write the suite's plots into the folder."""
    for name, figure in _PLOTS[suite](results) if suite in _PLOTS else ():
        lines = {
            label: line
            for axes in figure.axes
            for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        if lines:
            figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(folder / f"{name}.png", dpi=110)


def _panels(title: str, rows: int, columns: int, shared: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((11, 0.8 + 3.1 * rows), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    figure.subplots(rows, columns, sharey=shared)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def _style(results: Results, system: str) -> tuple[str, str, str]:
    if system in _STYLES:
        return _STYLES[system]
    peer, _, sync = system.partition(" ")
    if peer in _STYLES:
        label, colour, marker = _STYLES[peer]
        return f"{label}, {sync}", colour, marker
    role = results.roles[system]
    label, colour, marker = _STYLES[role]
    return system if list(results.roles.values()).count(role) > 1 else label, colour, marker


def _short(value: float, _: object = None) -> str:
    if value >= 100_000:
        return EngFormatter(sep="")(float(f"{value:.3g}"))
    return f"{float(f'{value:.3g}'):,g}"


def _lines(
    axes: Axes,
    results: Results,
    points: Mapping[float, Mapping[str, float]],
    suffix: str = "",
    dashes: str = "-",
) -> None:
    """One line for each system, through its medians at each x."""
    for system in results.roles:
        if own := {x: medians[system] for x, medians in points.items() if system in medians}:
            label, colour, marker = _style(results, system)
            style = {"color": colour, "marker": marker, "linestyle": dashes}
            axes.plot(list(own), list(own.values()), label=label + suffix)[0].set(**style)


def _log_axes(axes: Axes, ticks: Mapping[float, str], title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    if not axes.lines:
        axes.set_axis_off()
        return
    axes.loglog()
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xticks([], minor=True)
    low, high = axes.get_ylim()
    if high / low < 4:
        axes.set_ylim(low / 2, high * 2)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(_short))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _bars(axes: Axes, results: Results, cell: Cell, figure: str, title: str) -> list[str]:
    """Returns the systems that have a bar, from the top down."""
    medians = results.medians(cell, figure)
    # The relay makes no object of a message, so its rate says nothing for small ones.
    if figure == _RATE:
        medians.pop("relay", None)
    styles = [_style(results, system) for system in medians]
    values = list(medians.values())
    bars = axes.barh([each[0] for each in styles], values, color=[each[1] for each in styles])
    axes.bar_label(bars, [_short(value) for value in values], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.35)
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)
    axes.set_title(title, fontsize=10)
    return list(medians)


def _rivalry(axes: Axes, results: Results, cell: Cell, figure: str, title: str) -> None:
    """Bars, with those that stay on one machine below a line, and RBMQ's ratio to its best peer."""
    local = [name for name, role in results.roles.items() if role in ("shm", "local peer")]
    runs = sorted(results.runs, key=lambda run: run.system in local)
    systems = _bars(axes, replace(results, runs=runs), cell, figure, title)
    for system, label in zip(systems, axes.texts, strict=True):
        if system in results.ours() and (ratio := results.to_best_peer(system, cell, figure)):
            label.set_text(f"{label.get_text()} ({_short(ratio)}x)")
    if 0 < (above := sum(system not in local for system in systems)) < len(systems):
        axes.axhline(above - 0.5, color="#999999", linestyle=":")
    axes.margins(x=1.6)


def _targets(results: Results) -> Iterator[tuple[str, Figure]]:
    figure, panels = _panels("One publisher, and one subscriber unless stated", 2, 3)
    figure.supxlabel(
        "In brackets: times the best peer. Shared memory is set against all peers, "
        "and the other transports against those above the line, which cross networks.",
        fontsize=9,
    )
    cells: list[tuple[Cell, str, str]] = [
        (Throughput(32), _RATE, "32 B, messages/s"),
        (Throughput(32, 4), _RATE, "32 B, 4 subscribers,\nmessages/s"),
        (Throughput(suites.KIB), _RATE, "1 KiB, messages/s"),
        (Throughput(32 * suites.KIB), _BYTES, "32 KiB, MB/s"),
        (Throughput(512 * suites.KIB), _BYTES, "512 KiB, MB/s"),
        (suites.IDLE_TRIP, "round_trip_p50_us", "Round trip p50, µs\n(less is better)"),
    ]
    for axes, (cell, name, title) in zip(panels, cells, strict=True):
        _rivalry(axes, results, cell, name, title)
    yield "headline", figure


def _sizes(results: Results) -> Iterator[tuple[str, Figure]]:
    ticks: dict[float, str] = {size: size_name(size) for size in suites.SIZES}
    for file, name, unit in (("messages", _RATE, "Messages/s"), ("bytes", _BYTES, "MB/s")):
        figure, panels = _panels(f"{unit} from one publisher to each subscriber", 2, 2, True)
        for axes, count in zip(panels, suites.SUBSCRIBER_COUNTS, strict=True):
            cells = {float(size): Throughput(size, count) for size in suites.SIZES}
            _lines(axes, results, {x: results.medians(cell, name) for x, cell in cells.items()})
        for axes, count in zip(panels, suites.SUBSCRIBER_COUNTS, strict=True):
            _log_axes(axes, ticks, f"{count} subscriber{'s' * (count != 1)}", "Payload", unit)
        yield file, figure


def _load(results: Results) -> Iterator[tuple[str, Figure]]:
    figure, panels = _panels("CPU at a fixed rate, in µs per message (less is better)", 2, 2)
    cells = [(who, cell) for who in ("broker", "subscriber") for cell in suites.FIXED_RATES]
    for axes, (who, cell) in zip(panels, cells, strict=True):
        _bars(axes, results, cell, f"{who}_cpu_seconds_per_million", f"{who.title()}: {cell.name}")
    yield "cpu", figure

    figure, panels = _panels("Round trip of 34 bytes (less is better)", 1, 3, True)
    trips: list[Cell] = [suites.IDLE_TRIP, suites.LIGHT_LOAD, suites.HEAVY_LOAD]
    places = {100 / (100 - percent): f"p{percent:g}" for percent in PERCENTILES}
    for axes, trip in zip(panels, trips, strict=True):
        points = {x: results.medians(trip, f"round_trip_{p}_us") for x, p in places.items()}
        _lines(axes, results, points)
    for axes, trip in zip(panels, trips, strict=True):
        title = "One at a time" if trip is suites.IDLE_TRIP else trip.name.replace("round", "Round")
        _log_axes(axes, {x: p[1:] for x, p in places.items()}, title, "Percentile", "µs")
    yield "round-trip", figure


def _flow(results: Results) -> Iterator[tuple[str, Figure]]:
    figure, panels = _panels("Messages/s delivered", 1, len(suites.FLOW_SIZES))
    for axes, size in zip(panels, suites.FLOW_SIZES, strict=True):
        rates = [results.best("tcp", FlowControl(size), _RATE + end) for end in ("", "_without")]
        values = [rate or 0 for rate in rates]
        bars = axes.bar(["Flow control on", "Off"], values, color=[_STYLES["tcp"][1], "#999999"])
        axes.bar_label(bars, [_short(value) for value in values])
        axes.yaxis.set_major_formatter(FuncFormatter(_short))
        axes.set_title(f"{size_name(size)} over TCP")
    yield "flow-control", figure


def _splice(results: Results) -> Iterator[tuple[str, Figure]]:
    figure, panels = _panels("ROut.splice and a relay that copies in Python", 1, 2)
    ticks: dict[float, str] = {size: size_name(size) for size in suites.SPLICE_SIZES}
    shown = [(_BYTES, "Rate", "MB/s"), ("relay_cpu_seconds_per_gigabyte", "Relay's CPU", "s/GB")]
    for axes, (name, title, unit) in zip(panels, shown, strict=True):
        for spliced, suffix, dashes in ((True, ": splice", "-"), (False, ": copying", "--")):
            points = {x: results.medians(Forwarding(int(x), spliced), name) for x in ticks}
            _lines(axes, results, points, suffix, dashes)
        _log_axes(axes, ticks, title, "Segment", unit)
    yield "splice", figure


def _growth(results: Results) -> Iterator[tuple[str, Figure]]:
    figure, panels = _panels("32-byte messages received per second, in all", 1, 3, True)
    for axes, (what, counts) in zip(panels, suites.GROWTH.items(), strict=True):
        cells = {float(count): Growth(**{what: count}) for count in counts}
        points = {x: results.medians(cell, "deliveries_per_second") for x, cell in cells.items()}
        _lines(axes, results, points)
    for axes, (what, counts) in zip(panels, suites.GROWTH.items(), strict=True):
        ticks: dict[float, str] = {count: EngFormatter(sep="")(count) for count in counts}
        _log_axes(axes, ticks, "", what.title(), "Messages/s")
    yield "growth", figure


def _logs(results: Results) -> Iterator[tuple[str, Figure]]:
    figure, panels = _panels("One publisher, until all is acknowledged. RBMQ always syncs", 1, 2)
    _bars(panels[0], results, suites.DURABLE, _RATE, "100 B, messages/s")
    title = "32 KiB, as a share of a plain write\nwith the same syncs"
    _bars(panels[1], results, suites.AGAINST_DISK, "share_of_plain", title)
    yield "logs", figure


def _applications(results: Results) -> Iterator[tuple[str, Figure]]:
    figure, panels = _panels("Exchange feed, 38,000 messages/s (less is better)", 1, 2, True)
    ticks: dict[float, str] = {count: str(count) for count in suites.MARKET}
    for axes, name in zip(panels, ("mean", "p99"), strict=True):
        cells = suites.MARKET.items()
        _lines(axes, results, {x: results.medians(cell, f"latency_{name}_us") for x, cell in cells})
    for axes, title in zip(panels, ("Mean latency", "99th percentile"), strict=True):
        _log_axes(axes, ticks, title, "Subscribers to everything", "µs")
    yield "market", figure

    figure, (axes,) = _panels("A delivery server that takes in video (less is better)", 1, 1)
    _bars(axes, results, suites.VIDEO, "delivery_cpu_us_per_chunk", "CPU per 500 kB chunk, µs")
    yield "video", figure


_PLOTS: dict[str, Callable[[Results], Iterator[tuple[str, Figure]]]] = {
    "targets": _targets,
    "sizes": _sizes,
    "load": _load,
    "flow": _flow,
    "splice": _splice,
    "growth": _growth,
    "logs": _logs,
    "applications": _applications,
}
