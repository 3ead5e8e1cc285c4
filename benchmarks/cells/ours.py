"""The base of the experiments that have no counterpart in the peers."""

import resource
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from rbmq._bench.cells import Figures, Throughput
from rbmq._bench.processes import RunFailed
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import System


class OurCell(ABC):
    """A cell that holds its own programs, which use the blocking clients on a system's config."""

    def suits(self, system: System) -> bool:
        return type(system) is Rbmq

    def run(self, system: System, seconds: float) -> Figures:
        if not isinstance(system, Rbmq):
            raise RunFailed("only RBMQ runs this cell")
        return self._measure(system, seconds)

    @abstractmethod
    def _measure(self, system: Rbmq, seconds: float) -> Figures: ...


def with_settings(system: Rbmq, **settings: object) -> Rbmq:
    """The same system, but for these keys of its config."""
    return replace(system, config=system.config.replace(**settings))


def by_turns(changed: Rbmq, plain: Rbmq, size: int, seconds: float) -> Figures:
    """Floods on both, in an order that cancels a steady drift of the machine."""
    rates = [
        Throughput(size).run(each, seconds / 4)["messages_per_second"]
        for each in (changed, plain, plain, changed)
    ]
    with_it, without = fmean(rates[::3]), fmean(rates[1:3])
    return {
        "messages_per_second": with_it,
        "messages_per_second_without": without,
        "share_of_without": with_it / without,
    }


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
