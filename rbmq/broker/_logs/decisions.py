"""A lone broker's batches for sharded logs, from when they are decided until they are applied.

The decision is to rename the gathered batch to stages/decided.WRITER.LOG. Once every shard has its
part, the writer's mark goes to shard 0, where a log with one shard has it too.
"""

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rbmq._wire.errors import LogError
from rbmq._wire.files import explained, sync
from rbmq.broker._logs.batches import Gatherer, unfinished
from rbmq.broker._logs.catalogue import Catalogue
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.log import Log, Mark

_DECIDED = "decided"


def decided_folders(disk: DataDir) -> list[Path]:
    with explained("list the stages"):
        return sorted(disk.stages.glob(f"{_DECIDED}.{'[0-9a-f]' * 16}.*"))


@dataclass
class _Decision:
    folder: Path
    log_name: str
    batch: Log | None = None


class Decisions:
    """The constructor and `close` wait for the disk. Each writer makes one call at a time."""

    def __init__(self, disk: DataDir, catalogue: Catalogue, gatherer: Gatherer) -> None:
        self._disk, self._catalogue, self._gatherer = disk, catalogue, gatherer
        self._by_writer: dict[str, _Decision] = {}
        for folder in decided_folders(disk):
            _, writer, log_name = folder.name.split(".", 2)
            decision = self._by_writer[writer] = _Decision(folder, log_name)
            with contextlib.suppress(LogError):  # `finish` tries again, and says why.
                decision.batch = gatherer.open(folder)

    def writers(self) -> list[str]:
        return list(self._by_writer)

    def logs(self) -> dict[Path, Log]:
        return {each.folder: each.batch for each in self._by_writer.values() if each.batch}

    async def decide(self, writer: str, log_name: str, gathered: Path) -> None:
        folder = self._disk.stages / f"{_DECIDED}.{writer}.{log_name}"
        try:
            with explained("commit the batch"):
                await self._disk.wait_for(partial(gathered.rename, folder))
        except LogError:
            self._gatherer.remove(gathered)
            raise
        self._by_writer[writer] = _Decision(folder, log_name)

    async def finish(self, writer: str) -> None:
        """Applies the writer's decided batch, if it has one."""
        if (decision := self._by_writer.get(writer)) is None:
            return
        batch, mark = await self._disk.wait_for(partial(self._read, writer, decision))
        try:
            with explained(f"apply {decision.folder}"):
                await self._disk.wait_for(partial(sync, self._disk.stages))
                await self._apply(decision.log_name, batch, mark)
                self._disk.discard(decision.folder)
        except LogError as error:
            raise unfinished(mark.value, error) from None
        del self._by_writer[writer]
        batch.close()

    def close(self) -> None:
        for log in self.logs().values():
            log.close()

    async def _apply(self, log_name: str, batch: Log, mark: Mark) -> None:
        # A backup that is being taken may have missed the decision, and must then have no part.
        async with self._catalogue.pinned():
            first = self._first_shard(log_name)
        last = first and first.find_mark(mark.key)
        if first is None or (last and last.value >= mark.value):
            return
        await self._gatherer.apply(log_name, batch, mark)
        if self._first_shard(log_name) is first:
            await self._disk.wait_for(partial(first.commit, (), (), 0, mark))

    def _first_shard(self, log_name: str) -> Log | None:
        exists = log_name in self._catalogue.settings
        return self._catalogue.shards_of(log_name)[0].log if exists else None

    def _read(self, writer: str, decision: _Decision) -> tuple[Log, Mark]:
        try:
            decision.batch = decision.batch or self._gatherer.open(decision.folder)
            if (mark := decision.batch.find_mark(int(writer, 16))) is None:
                raise LogError("it has lost its end")
        except LogError as error:
            raise LogError(
                f"a committed batch may not be whole in the log {decision.log_name!r}, and cannot "
                f"be read: {error}; stop the broker and remove {decision.folder}, and the query "
                "will write all of the batch again"
            ) from None
        return decision.batch, mark
