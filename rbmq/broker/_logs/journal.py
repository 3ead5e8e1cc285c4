"""How a shard's consumers and groups reach the disk."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rbmq.broker._logs.database import Databases
from rbmq.broker._logs.disk import DataDir

_T = TypeVar("_T")

LEADER_IS_CHANGING = "the log is changing its leader"


class Journal:
    """A leader in a cluster has one that also waits for the other copies."""

    def __init__(self, disk: DataDir, folder: Path) -> None:
        self.disk = disk
        self.databases = Databases(folder)

    async def change(self, work: Callable[[], _T]) -> _T:
        """Returns once no crash can undo what `work` has changed in the databases."""
        return await self.disk.wait_for(work)

    async def settle(self) -> None:
        """Returns once no crash can undo what the databases have now.

        An answer that rests on them needs this, even if it has changed nothing.
        """
