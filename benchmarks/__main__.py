"""Measure RBMQ beside other messaging systems: `python -m benchmarks --help`."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

import rbmq
from benchmarks.cells.growth import allow_many_files
from benchmarks.cells.operation import Encrypted
from benchmarks.disk import DEFAULT_DISK
from benchmarks.plots import draw
from benchmarks.report import comparison, report
from benchmarks.results import Results, describe_machine
from benchmarks.roster import NAMES, role_of, systems_named
from benchmarks.suites import NAMED, SUITES, Entry, anywhere, plan_of
from benchmarks.systems.peer import Encrypting, Peer
from rbmq._bench.cells import Cell, Throughput
from rbmq._bench.disk import check_disk
from rbmq._bench.processes import forking_workers
from rbmq._bench.runs import run_plan
from rbmq._bench.system import System
from rocketnet._core import values


def main(
    suites: Annotated[str, typer.Option(help="Which to run, separated by commas.")] = ",".join(
        SUITES
    ),
    cells: Annotated[
        str | None,
        typer.Option(
            help="Run these in place of the suites, and only print them: payload sizes to flood "
            f"with, or {', '.join(NAMED)}."
        ),
    ] = None,
    systems: Annotated[str, typer.Option(help="Which to measure.")] = ",".join(NAMES),
    config: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Run RBMQ on this file, in place of those in configs/. Repeat it to compare.",
        ),
    ] = None,
    subscribers: Annotated[int, typer.Option(min=0, help="For the sizes in --cells.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Runs behind each median.")] = 3,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="How long a run lasts, in place of each cell's own.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Shorter runs, and fewer sizes.")] = False,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for the suites' JSON and plots.")
    ] = Path("bench-results"),
    disk: Annotated[
        Path,
        typer.Option(
            metavar="FOLDER",
            help="Where the logs, queues and cluster suites write some GB, for a while.",
        ),
    ] = DEFAULT_DISK,
    redraw: Annotated[
        bool, typer.Option("--redraw", help="Measure nothing: report on the JSON in --out.")
    ] = False,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the runs of --cells to this file.")
    ] = None,
) -> None:
    """Measure RBMQ beside other brokers, each started here on loopback."""
    if json and cells is None:
        raise typer.BadParameter("it goes with --cells; suites write to --out", param_hint="--json")
    if json and not json.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {json.parent}", param_hint="--json")
    if redraw:
        _report(out)
        return
    names = _choose(systems, NAMES, "--systems")
    chosen = [system for name in names for system in systems_named(name, config or [])]
    allow_many_files()
    if cells is not None:
        wanted = {each.cell: each for name in _split(cells) for each in _cells(name, subscribers)}
        plan = [
            (entry.cell, system, entry.seconds if seconds is None else seconds)
            for entry in wanted.values()
            for system in chosen
            if entry.runs_on(system)
        ]
        if not plan:
            raise typer.BadParameter("none of these systems runs them", param_hint="--cells")
        results = _measure("cells", plan, repeats)
        typer.echo(comparison(results))
        if json:
            results.save(json)
        return
    plans = {
        name: plan_of(name, chosen, quick, seconds, disk)
        for name in _choose(suites, SUITES, "--suites")
    }
    if not any(plans.values()):
        raise typer.BadParameter("none of these systems runs them", param_hint="--suites")
    if any(plans.get(name) for name in ("logs", "queues", "cluster")):
        check_disk(disk)
    out.mkdir(parents=True, exist_ok=True)
    for name, plan in plans.items():
        if plan:
            _measure(name, plan, repeats).save(out / f"{name}.json")
    _report(out)


def _measure(title: str, plan: Sequence[tuple[Cell, System, float]], repeats: int) -> Results:
    systems = {system.name: system for _, system, _ in plan}
    versions = {name: each.version() for name, each in systems.items() if isinstance(each, Peer)}
    for cell, each, _ in plan:
        if isinstance(cell, Encrypted) and isinstance(each, Encrypting):
            versions[f"{each.name} encrypted"] = f"{each.name} encrypts by {each.encryption}"
    with forking_workers():
        runs = run_plan(list(plan) * repeats, lambda line: typer.echo(f"{title} {line}", err=True))
    roles = {name: role_of(system) for name, system in systems.items()}
    seconds = {cell.name: length for cell, _, length in plan}
    return Results(describe_machine(), versions, roles, repeats, seconds, runs)


def _report(folder: Path) -> None:
    paths = {name: folder / f"{name}.json" for name in SUITES}
    found = {name: Results.load(path) for name, path in paths.items() if path.exists()}
    if not found:
        raise typer.BadParameter(f"{folder} has no results; run `make bench`", param_hint="--out")
    text = report(found)
    (folder / "report.md").write_text(text + "\n", encoding="utf-8")
    typer.echo(text)
    for name, results in found.items():
        draw(name, results, folder)
    typer.echo(f"\nThis report, every run and the plots are in {folder}", err=True)


def _split(names: str) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for name in names.split(",")))


def _choose(names: str, known: Collection[str], option: str) -> list[str]:
    for name in _split(names):
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {','.join(known)}", param_hint=option)
    return _split(names)


def _cells(name: str, subscribers: int) -> list[Entry]:
    if name in NAMED:
        return NAMED[name]
    try:
        size = values.parse_size(name)
    except ValueError as error:
        others = ", ".join(NAMED)
        raise typer.BadParameter(f"{error}, or one of {others}", param_hint="--cells") from None
    if size < 1:
        raise typer.BadParameter("a payload is at least 1 byte", param_hint="--cells")
    return anywhere(Throughput(size, subscribers))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(main)
    try:
        app()
    except rbmq.Error as error:
        sys.exit(f"benchmarks: {error}")
