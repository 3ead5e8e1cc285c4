"""This checkout beside the last release: `python -m benchmarks.release --help`."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.disk import DEFAULT_DISK
from rbmq._bench.cells import check_count, size_name
from rbmq._bench.disk import scratch
from rbmq._bench.processes import RunFailed
from rbmq._bench.table import print_table

RELEASE = "52e21d6"
_ROOT = Path(__file__).parents[1]
_PROGRAMS = Path(__file__).with_name("release_programs.py")
_SIZES = (32, 1 << 10, 512 << 10)
_GROUP = 4
_LOGGED_SIZE = 100


def released_build(commit: str = RELEASE) -> Path:
    """A folder with the release's packages, built once from this repository's history."""
    built = _ROOT / "build" / "released" / f"{commit}-{sysconfig.get_config_var('SOABI')}"
    if built.exists():
        return built
    built.parent.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        raise RunFailed(f"this clone lacks {commit}; run `git fetch --unshallow`")
    with tempfile.TemporaryDirectory(dir=built.parent) as source:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
        build = [sys.executable, "setup.py", "-q", "build", "--build-lib", "packages"]
        # Cython would take this checkout's .pxd files from a PYTHONPATH that names it.
        subprocess.run(build, cwd=source, check=True, env=os.environ | {"PYTHONPATH": ""})
        Path(source, "packages").rename(built)
    return built


def _hash_of(revision: str) -> str:
    """A build is kept under its commit's hash, since a branch moves on."""
    command = ["git", "rev-parse", "--short=7", "--verify", "--end-of-options"]
    found = subprocess.run(
        [*command, f"{revision}^{{commit}}"], cwd=_ROOT, capture_output=True, text=True
    )
    if found.returncode:
        raise typer.BadParameter(f"this clone has no commit {revision!r}", param_hint="--against")
    return found.stdout.strip()


class _Run(contextlib.ExitStack):
    """A broker of one build, and the programs that are started on it."""

    def __init__(self, home: Path, config: Path) -> None:
        super().__init__()
        self._environment = os.environ | {"PYTHONPATH": str(home), "ROCKETBUFS_CONFIG": str(config)}
        self._home = home

    def start(self, *arguments: object) -> Iterator[Any]:
        """What the program says. It has said that it is ready, and on which build it runs."""
        command = [sys.executable, "-P", str(_PROGRAMS), json.dumps(arguments)]
        process = subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE)
        self.enter_context(process)
        self.callback(process.kill)
        said = map(json.loads, process.stdout or ())
        if next(said, None) != str(self._home):
            raise RunFailed(f"{arguments[0]} did not start on the build in {self._home}")
        return said


def _rate(run: _Run, address: str, size: int, members: int, seconds: float) -> float:
    group = "pool" if members else None
    counters = [run.start("count", address, size, group) for _ in range(members or 1)]
    sent, start = next(run.start("flood", address, size, seconds))
    counts, ends = zip(*map(next, counters), strict=True)
    check_count(sum(counts), sent)
    return float(sent / (max(ends) - start))


def _measure(home: Path, config: Path, cell: tuple[int, int] | str, seconds: float) -> float:
    with _Run(home, config) as run:
        if cell == "append":
            address = next(run.start("broker", str(run.enter_context(scratch(DEFAULT_DISK)))))
            return float(next(run.start("append", address, _LOGGED_SIZE, seconds)))
        address = next(run.start("broker"))
        if isinstance(cell, tuple):
            return _rate(run, address, *cell, seconds)
        run.start("echo", address)
        return float(next(run.start(cell, address, seconds)))


def _name_of(cell: tuple[int, int] | str) -> str:
    if cell == "append":
        return f"{size_name(_LOGGED_SIZE)} into a log: messages/s"
    if isinstance(cell, str):
        return f"{'Round trip' if cell == 'ping' else 'Request'}, median µs"
    size, members = cell
    return f"{size_name(size)}{f', group of {members}' if members else ''}: messages/s"


def main(
    config: Annotated[Path, typer.Option(exists=True, dir_okay=False)] = _ROOT / "configs/tcp.toml",
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each build for each row.")] = 7,
    seconds: Annotated[float, typer.Option(min=0, help="How long a run lasts.")] = 1.0,
    only: Annotated[str, typer.Option(help="Measure the rows whose names have this.")] = "",
    against: Annotated[
        str | None, typer.Option(metavar="COMMIT", help="Build this in place of the last release.")
    ] = None,
) -> None:
    """Measure both builds in turn. A ratio is the median over pairs of runs that were adjacent."""
    commit = _hash_of(against) if against else RELEASE
    homes = [released_build(commit), _ROOT]
    floods = [(size, members) for members in (0, _GROUP) for size in _SIZES]
    cells: list[tuple[int, int] | str] = [*floods, "append", "ping", "ask"]
    rows = []
    for cell in (each for each in cells if only in _name_of(each)):
        runs: dict[Path, list[float]] = {home: [] for home in homes}
        for turn in range(rounds):
            for home in reversed(homes) if turn % 2 else homes:
                runs[home].append(_measure(home, config.resolve(), cell, seconds))
        ratios = [new / old for old, new in zip(*runs.values(), strict=True)]
        medians = [f"{statistics.median(each):,.1f}" for each in runs.values()]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([_name_of(cell), *medians, f"{statistics.median(ratios):.2f}", spread])
    print_table(["", commit, "This checkout", "Ratio", "Range"], rows)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(main)
    app()
