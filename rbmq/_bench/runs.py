"""Repeats of every cell on every system that it suits, and their medians."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rbmq._bench.cells import Cell, Figures
from rbmq._bench.processes import RunFailed
from rbmq._bench.system import System


@dataclass(frozen=True)
class Run:
    """What one cell measured on one system, once."""

    system: str
    cell: str
    figures: Figures


def run_interleaved(
    systems: Sequence[System],
    cells: Sequence[Cell],
    repeats: int,
    seconds: float,
    progress: Callable[[str], None],
) -> list[Run]:
    """Let the systems take turns, so that a drift in the machine's speed falls on all alike."""
    plan = [(cell, system, seconds) for cell in cells for system in systems if cell.suits(system)]
    return run_plan(plan * repeats, progress)


def run_plan(
    plan: Sequence[tuple[Cell, System, float]], progress: Callable[[str], None]
) -> list[Run]:
    """Run each cell on its system for its seconds."""
    runs = []
    for number, (cell, system, seconds) in enumerate(plan, 1):
        progress(f"[{number}/{len(plan)}] {system.name}: {cell.name}")
        try:
            runs.append(Run(system.name, cell.name, cell.run(system, seconds)))
        except RunFailed as error:
            raise RunFailed(f"{system.name}, {cell.name}: {error}") from None
    return runs


def medians(runs: Iterable[Run]) -> Figures:
    """The median of each figure, over the runs that have it."""
    samples = defaultdict(list)
    for run in runs:
        for name, value in run.figures.items():
            samples[name].append(value)
    return {name: statistics.median(values) for name, values in samples.items()}
