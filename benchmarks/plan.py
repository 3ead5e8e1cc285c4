"""Check the rate that `rbmq plan` predicts for this machine against floods of each workload."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.disk import DEFAULT_DISK
from rbmq._bench.cells import Throughput
from rbmq._bench.loaded import LoadedRbmq
from rbmq._bench.processes import forking_workers
from rbmq._bench.table import print_table
from rocketbufs import Config

_FLOODS = 3


class Workload(NamedTuple):
    """Every subscriber gets every message. The subscribers share the filters equally."""

    size: int
    publishers: int = 1
    subscribers: int = 1
    subscriptions: int = 0
    matches: int = 0
    is_stored: bool = False
    transport: str = "tcp"


# `rbmq plan` itself measures none of these sizes, and none of these numbers of filters.
WORKLOADS = {
    "small": Workload(64),
    "fan-out": Workload(2000, subscribers=3),
    "stored": Workload(10_000, subscribers=0, is_stored=True),
    "filtered": Workload(200, subscribers=2, subscriptions=10_000, matches=40),
    "shm": Workload(700, subscribers=2, transport="shm"),
    # These two are a check on the others, so do not tune the model to them.
    "large": Workload(100_000, publishers=2, subscribers=2),
    "mixed": Workload(300, subscriptions=3000, matches=6, is_stored=True),
}


def predict(workload: Workload, disk: Path) -> dict[str, Any]:
    """Runs the command as a user would. The rate that it is asked for changes no prediction."""
    names = ["size", "publishers", "subscribers", "transport"]
    names += ["subscriptions", "matches"] * bool(workload.subscriptions)
    options = [f"--{name}={getattr(workload, name)}" for name in names]
    options += ["--log", f"--disk={disk}"] * workload.is_stored
    command = [sys.executable, "-m", "rbmq", "plan", "--rate=1", "--json", *options]
    environment = {**os.environ, "ROCKETBUFS_CONFIG": ""}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if run.returncode:
        sys.exit(run.stderr)
    return dict(json.loads(run.stdout)["this_machine"])


def measure(workload: Workload, disk: Path, seconds: float) -> float:
    system = LoadedRbmq(
        "rbmq",
        Config(transport=workload.transport),
        publishers=workload.publishers,
        disk=disk if workload.is_stored else None,
        accounts=workload.subscriptions // (workload.matches or 1),
        matches=workload.matches // (workload.subscribers or 1),
    )
    cell = Throughput(workload.size, workload.subscribers)
    with forking_workers():
        floods = [cell.run(system, seconds) for _ in range(_FLOODS)]
    return statistics.median(flood["messages_per_second"] for flood in floods)


def compare(
    names: list[str], repeats: int, seconds: float, disk: Path, say: Callable[[str], None]
) -> dict[str, dict[str, Any]]:
    """Each prediction has its floods right after it, because the machine's speed drifts."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for name in names * repeats:
        plan = predict(WORKLOADS[name], disk)
        predicted, measured = plan["messages_per_second"], measure(WORKLOADS[name], disk, seconds)
        say(f"{name}: predicted {predicted:,.0f} ({plan['limit']}), measured {measured:,.0f}")
        run = {"predicted": predicted, "measured": measured, "ratio": predicted / measured}
        runs[name].append(run | {"limit": plan["limit"]})
    return {
        name: {
            key: statistics.median(run[key] for run in each)
            for key in ("predicted", "measured", "ratio")
        }
        | {"limit": statistics.mode(run["limit"] for run in each), "runs": each}
        for name, each in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median")
    parser.add_argument("--seconds", type=float, default=1, help="how long a flood lasts")
    parser.add_argument("--disk", type=Path, default=DEFAULT_DISK, help="where logs are written")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats is 1 or more")
    say = functools.partial(print, file=sys.stderr)
    figures = compare(options.only, options.repeats, options.seconds, options.disk, say)
    print_table(
        ["Workload", "Limit", "Predicted/s", "Measured/s", "Predicted / measured", "In each run"],
        (
            [
                name,
                row["limit"],
                f"{row['predicted']:,.0f}",
                f"{row['measured']:,.0f}",
                f"{row['ratio']:.2f}",
                " ".join(f"{run['ratio']:.2f}" for run in row["runs"]),
            ]
            for name, row in figures.items()
        ),
    )
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
