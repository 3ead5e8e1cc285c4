"""What outlasts a leader of the stages' log: the stages in it, and each writer's last decision."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rbmq._wire.errors import LogError
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.log import Mark

_STEPS = (
    """
    CREATE TABLE stages (name TEXT PRIMARY KEY, key INTEGER NOT NULL, start INTEGER NOT NULL);
    CREATE TABLE writers (id TEXT PRIMARY KEY, turn INTEGER NOT NULL, decision BLOB NOT NULL);
    CREATE TABLE counter (id INTEGER PRIMARY KEY, last INTEGER NOT NULL)
    """,
)
_MOST_WRITERS = 16384


class Share(Struct):
    """Where a batch is in the stages' log."""

    keys: list[int]
    start: int
    until: int
    messages: int
    size: int


class Decision(Struct):
    mark: Mark
    log: str
    log_id: str
    share: Share | None
    """None once it is applied."""


class Ledger:
    """A change returns once every in-sync copy has it. If one fails, a later leader may yet find
    it, so a decision counts here from the moment at which it is first tried."""

    def __init__(self, kept: KeptLog, disk: DataDir) -> None:
        self._kept, self._disk = kept, disk
        self._database = kept.database("stages.db", _STEPS)
        self._turn = asyncio.Lock()
        self._counter = 0
        self._dropped: list[str] = []
        self.decisions: dict[str, Decision] = {}
        """By writer, with the least recent first."""
        self.unapplied: dict[str, Share] = {}

    async def load(self) -> list[tuple[str, int, int]]:
        """Returns the name, the key and the start of each stage, oldest first."""

        def read() -> list[list[Any]]:
            queries = (
                "SELECT name, key, start FROM stages ORDER BY start",
                "SELECT id, decision FROM writers ORDER BY turn",
                "SELECT last FROM counter",
            )
            return [self._database.select(query) for query in queries]

        stages, writers, counter = await self._disk.wait_for(read)
        self._counter = counter[0][0] if counter else 0
        try:
            for writer, stored in writers:
                self._note(writer, msgspec.json.decode(stored, type=Decision))
        except msgspec.DecodeError as error:
            raise LogError(f"{self._database.path} is damaged: {error}") from None
        return stages

    def next_key(self) -> int:
        """The log's marks remember the streams of old stages, so no key is used again."""
        self._counter += 1
        return self._counter

    async def add_stage(self, name: str, key: int, start: int) -> None:
        await self._change(("INSERT OR REPLACE INTO stages VALUES (?, ?, ?)", name, key, start))

    def drop_stage(self, name: str) -> None:
        """With the next change. A stage that comes back without its rows can only be refused."""
        self._dropped.append(name)

    async def confirm(self) -> None:
        """Returns only if this broker still leads."""
        await self._change()

    async def flush(self) -> None:
        if self._dropped:
            await self._change()

    async def decide(self, writer: str, decision: Decision) -> None:
        self._note(writer, decision)
        await self._change(self._storing(writer, decision))

    async def mark_applied(self, writer: str) -> None:
        applied = msgspec.structs.replace(self.decisions[writer], share=None)
        changes = [self._storing(writer, applied)]
        oldest = next((each for each in self.decisions if each not in self.unapplied), None)
        if oldest and len(self.decisions) > _MOST_WRITERS:
            del self.decisions[oldest]
            changes.append(("DELETE FROM writers WHERE id = ?", oldest))
        await self._change(*changes)
        self._note(writer, applied)

    def _note(self, writer: str, decision: Decision) -> None:
        self.decisions.pop(writer, None)
        self.decisions[writer] = decision
        if decision.share:
            self.unapplied[writer] = decision.share
        else:
            self.unapplied.pop(writer, None)

    def _storing(self, writer: str, decision: Decision) -> tuple[Any, ...]:
        self._counter += 1
        stored = msgspec.json.encode(decision)
        return "INSERT OR REPLACE INTO writers VALUES (?, ?, ?)", writer, self._counter, stored

    async def _change(self, *statements: Sequence[Any]) -> None:
        async with self._turn:
            dropped, counter = self._dropped.copy(), self._counter

            def write() -> None:
                with self._database.changing() as connection:
                    names = [(name,) for name in dropped]
                    connection.executemany("DELETE FROM stages WHERE name = ?", names)
                    connection.execute("INSERT OR REPLACE INTO counter VALUES (0, ?)", (counter,))
                    for statement, *values in statements:
                        connection.execute(statement, values)

            await self._kept.change(write)
            del self._dropped[: len(dropped)]
