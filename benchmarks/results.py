"""One suite's runs, as they are kept in JSON. Every table and plot is made from these alone."""

import os
import platform
import statistics
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rbmq._bench.cells import Cell
from rbmq._bench.processes import RunFailed
from rbmq._bench.runs import Run

# Stands for the peers that cross networks together with those that stay on one machine.
ANY_PEER = "any peer"
_PEER_ROLES = ("peer", "local peer")


@dataclass(frozen=True)
class Results:
    """`roles` has each system's part (see `role_of`), and `seconds` each cell's run length."""

    machine: str
    versions: dict[str, str]
    roles: dict[str, str]
    repeats: int
    seconds: dict[str, float]
    runs: list[Run]

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise RunFailed(f"{path}: {error}; delete it, or run that suite again") from None

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def samples(self, cell: Cell | str, figure: str) -> dict[str, list[float]]:
        """Every run's value, for each system that has one."""
        name = cell if isinstance(cell, str) else cell.name
        values: dict[str, list[float]] = {}
        for run in self.runs:
            if run.cell == name and figure in run.figures:
                values.setdefault(run.system, []).append(run.figures[figure])
        return values

    def medians(self, cell: Cell | str, figure: str) -> dict[str, float]:
        return {name: statistics.median(each) for name, each in self.samples(cell, figure).items()}

    def best(self, who: str, cell: Cell | str, figure: str) -> float | None:
        """The best median among the systems with that role or name."""
        wanted = set(_PEER_ROLES) if who == ANY_PEER else {who}
        medians = self.medians(cell, figure)
        values = [value for name, value in medians.items() if wanted & {name, self.roles[name]}]
        return (max if "_per_second" in figure else min)(values, default=None)

    def ratio(self, who: str, to: str, cell: Cell | str, figure: str) -> float | None:
        return divide(self.best(who, cell, figure), self.best(to, cell, figure))

    def ours(self) -> list[str]:
        """The systems that are RBMQ."""
        return [name for name, role in self.roles.items() if role not in (*_PEER_ROLES, "limit")]

    def to_best_peer(self, system: str, cell: Cell | str, figure: str) -> float | None:
        """Shared memory is set against every peer, and the rest against those on a network."""
        rivals = ANY_PEER if self.roles[system] == "shm" else "peer"
        return divide(self.medians(cell, figure).get(system), self.best(rivals, cell, figure))

    def has_peers(self) -> bool:
        return any(role in _PEER_ROLES for role in self.roles.values())


NO_RESULTS = Results("", {}, {}, 0, {}, [])


def divide(value: float | None, by: float | None) -> float | None:
    """None stands for what was not measured."""
    return value / by if value is not None and by else None


def describe_machine() -> str:
    """The processor, the cores that this process may use, the kernel and Python."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(models, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release()}, Python {platform.python_version()}"
    )
