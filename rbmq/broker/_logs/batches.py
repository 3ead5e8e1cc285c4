"""Exactly-once batches: telling a new one from a repeat, and adding one to several shards.

No one write can reach several shards. So such a batch is *gathered* from its stages into a log of
its own, which checks it; then *decided*, by one durable change; and then *applied*: routed like a
publisher's stream. Every application of a batch is the same stream, so the shards' marks leave out
what an earlier one has added.
"""

import asyncio
import hashlib
import shutil
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from rbmq._wire.admin_requests import Apply
from rbmq._wire.errors import LogError
from rbmq._wire.files import explained
from rbmq._wire.protocol import Ok
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.gather import gather
from rbmq.broker._logs.log import Log, Mark
from rbmq.broker._router import Router
from rbmq.broker._tenants import Tenants

Replay: TypeAlias = Callable[[Router, Log, int], Awaitable[None]]
"""Routes all that a log holds. Unless the key is 0, that goes to logs too, as that stream."""

STAGE_FOLDERS = "[0-9a-f]" * 16 + "-*"
MOST_STAGES = 100_000
TOO_MANY_STAGES = f"the broker keeps at most {MOST_STAGES:,} stages; use fewer partitions"
BEING_COMMITTED = "these messages are being committed, and can take no more"


def mark_of(request: Apply) -> Mark:
    run, attempt = int(request.run, 16) | 1, int(request.attempt, 16)
    return Mark(int(request.writer, 16), request.batch, run, attempt)


def answer_to_repeat(mark: Mark, last: Mark | None) -> Ok | None:
    """None if the batch is new. Raises if it is neither that nor a repeat of the last one."""
    if last is None or mark.value > last.value:
        return None
    if mark == last:
        return Ok()
    if mark.value < last.value:
        raise LogError(
            f"batch {mark.value} is older than batch {last.value}, which this query has committed; "
            "if its checkpoint has lost its offsets, delete all of the checkpoint to start anew"
        )
    if mark.run == last.run:
        raise LogError(
            f"batch {mark.value} has been committed in this run already; "
            "give each writer in one query a name of its own"
        )
    return Ok(replayed=True, attempt=f"{last.attempt:016x}")


def tenant_of_stage(name: str) -> str:
    return name.partition("@")[2]


def no_log_keeps(topic: str) -> LogError:
    return LogError(
        f"no log keeps the topic {topic!r}, and exactly once needs one log that "
        "keeps all the topics of a batch; create it first"
    )


def no_longer_staged(batch: int) -> LogError:
    return LogError(
        f"some rows of batch {batch} are no longer staged: they waited for longer "
        "than stage_timeout, or another run of the query has committed; restart the query"
    )


def unfinished(batch: int, cause: Exception) -> LogError:
    return LogError(
        f"batch {batch} is committed, but may not be whole in its log yet: {cause}; "
        "mend that and restart the query, and the broker adds the rest"
    )


class Gatherer:
    """Runs on the loop, but for `open`."""

    def __init__(self, tenants: Tenants, disk: DataDir, replay: Replay) -> None:
        self._tenants, self._disk, self._replay = tenants, disk, replay
        self._router = tenants.default.router

    async def gather(
        self,
        stages: tuple[Log, ...],
        patterns: tuple[str, ...],
        count: int,
        mark: Mark,
        share: tuple[Sequence[int], int, int] | None = None,
    ) -> Path:
        """Returns the batch's folder, under a name that the next start would remove."""
        folder = self._disk.trash_in(self._disk.stages)

        def make() -> None:
            with explained("gather the staged rows"):
                folder.mkdir()
            gather(folder, stages, patterns, count, self._router.max_payload, mark, share)

        making = self._disk.start(make)
        try:
            await asyncio.wrap_future(making)
        except BaseException:
            making.add_done_callback(lambda _: self.remove(folder))
            raise
        return folder

    def open(self, folder: Path) -> Log:
        """Waits for the disk."""
        log = Log(self._router, folder, False, stage=True)
        log.seal()
        return log

    async def apply(self, log: str, gathered: Log, mark: Mark) -> None:
        """Returns once every shard has committed its part."""
        digest = hashlib.blake2b(b"batch:%d:%d:%d:%d" % mark, digest_size=8).digest()
        key = int.from_bytes(digest, "little") | 1
        await self._replay(self._tenants.router_of(log), gathered, key)

    def remove(self, folder: Path) -> None:
        self._disk.start(partial(shutil.rmtree, folder, ignore_errors=True))
