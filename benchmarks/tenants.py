"""Measure what tenants do to each other, and a broker's memory under greedy and idle clients."""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.cells import greed, neighbours
from benchmarks.disk import DEFAULT_DISK
from rbmq._bench.disk import check_disk
from rbmq._bench.processes import forking_workers
from rbmq._bench.table import print_table

_MIB = 1 << 20
_TENANTS = 1000


def _fairness(rounds: int, seconds: float, yields: bool) -> dict[str, list[neighbours.Outcome]]:
    runs: dict[str, list[neighbours.Outcome]] = {name: [] for name in neighbours.NEIGHBOURS}
    for _ in range(rounds):
        for name, outcomes in runs.items():
            outcomes.append(neighbours.measure(name, seconds, yields))

    def row(name: str) -> list[str]:
        medians, tails, rates = zip(*runs[name], strict=True)
        ratios = [p99 / alone.p99 for p99, alone in zip(tails, runs["nobody"], strict=True)]
        return [
            name,
            *(f"{statistics.median(each) * 1e6:,.0f}" for each in (medians, tails)),
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{statistics.median(rates) / neighbours.RATE:.1%}" if rates[0] else "",
        ]

    headings = ["Beside a tenant that", "Median µs", "p99 µs", "p99 to alone", "Of its rate"]
    print("The neighbour's clients", "yield the processor:" if yields else "compete as equals:")
    print_table(headings, map(row, runs))
    return runs


def _memory(disk: Path) -> dict[str, object]:
    peaks = {mix: greed.peak_memory(mix, disk) for mix in greed.MIXES}
    print_table(
        [f"With max_memory = {greed.MAX_MEMORY // _MIB} MiB", "Most resident MiB", "Of the limit"],
        ([mix, f"{n / _MIB:.0f}", f"{n / greed.MAX_MEMORY:.0%}"] for mix, n in peaks.items()),
    )
    idle = {case: greed.idle_memory(case, disk, 0, 15) for case in greed.QUIET}
    print_table(
        ["Idle", "Most resident MiB", "After 15 s"],
        ([case, *(f"{n / _MIB:.0f}" for n in sizes)] for case, sizes in idle.items()),
    )
    each = greed.bytes_for_a_tenant(_TENANTS)
    print(f"Each of {_TENANTS:,} idle tenants costs {each / 1024:.1f} KiB.")
    return {"peaks": peaks, "idle": idle, "tenant": each}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--only", choices=["fairness", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4.0, help="of round trips in each run")
    parser.add_argument("--disk", type=Path, default=DEFAULT_DISK, help="where logs are written")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    figures: dict[str, object] = {}
    with forking_workers():
        if options.only != "memory":
            for key, yields in ("yielding", True), ("competing", False):
                figures[key] = _fairness(options.rounds, options.seconds, yields)
        if options.only != "fairness":
            check_disk(options.disk)
            figures["memory"] = _memory(options.disk)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
