"""The base of the experiments that have no counterpart in the peers."""

from abc import ABC, abstractmethod

from rbmq._bench.cells import Figures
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
