"""One log that the broker keeps: its folder, its readers and its consumers."""

import asyncio
import heapq
import logging
from pathlib import Path
from typing import Any

import msgspec

from rbmq._wire.errors import LogError
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.protocol import Commit, Ok, Read
from rbmq.broker._client import Client
from rbmq.broker._logs.consumers import Consumer, Consumers
from rbmq.broker._logs.disk import DataDir, explained, sync
from rbmq.broker._logs.log import Log
from rbmq.broker._router import Router
from rocketbufs import ConfigError, NotAuthorized

_log = logging.getLogger("rbmq.broker")
_VERSION = 1
_SETTINGS = "log.json"


def read_settings(folder: Path) -> LogSettings:
    path = folder / _SETTINGS
    try:
        with explained(f"open the log {folder.name!r}"):
            stored = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if type(version := stored.pop("version", None)) is not int or version < 1:
            raise ValueError("it has no valid version")
        if version > _VERSION:
            raise LogError(
                f"{path} has format version {version}, and this broker reads up to version "
                f"{_VERSION}; upgrade RocketBufs"
            )
        return LogSettings.read(**stored)
    except (ValueError, msgspec.DecodeError, ConfigError) as error:
        raise LogError(f"{path} is damaged: {error}; restore it from a backup") from None


def write_settings(folder: Path, settings: LogSettings) -> None:
    draft = folder / f"{_SETTINGS}.new"
    draft.write_bytes(msgspec.json.encode({"version": _VERSION} | msgspec.to_builtins(settings)))
    sync(draft)
    draft.replace(folder / _SETTINGS)
    sync(folder)


class KeptLog:
    """Making it and closing it wait for the disk. The rest runs on the loop."""

    def __init__(self, router: Router, disk: DataDir, name: str, settings: LogSettings) -> None:
        self.name = name
        self.settings = settings
        self.folder = disk.logs / name
        self.log = Log(router, self.folder, False, settings.max_age, settings.max_size)
        if self.log.cut:
            _log.warning("cut %d bytes of an unfinished write off the log %r", self.log.cut, name)
        try:
            self._consumers = Consumers(self.folder / "consumers.db")
        except LogError:
            self.log.close()
            raise
        self._disk = disk
        self._turn = asyncio.Lock()
        self._readers: dict[Client, str | None] = {}
        self._holders: dict[str, Client] = {}
        self._gone: str | None = None

    def extent(self) -> dict[str, Any]:
        stats = self.log.stats()
        return {
            "name": self.name,
            "id": self.log.id,
            "first_offset": stats.first_offset,
            "next_offset": stats.next_offset,
            "bytes": stats.size,
        }

    def entry(self, most_consumers: int | None = None) -> dict[str, Any]:
        """With `most_consumers`, it lists those furthest behind, and counts and sums them all."""
        known, extent = self._consumers.by_name.copy(), self.extent()
        offsets = {name: each.offset for name, each in known.items() if each.offset is not None}
        end = extent["next_offset"]
        if most_consumers is None:
            names = sorted(offsets)
        else:
            names = heapq.nsmallest(most_consumers, offsets, key=offsets.__getitem__)
            extent["consumer_count"] = len(offsets)
            extent["total_lag"] = end * len(offsets) - sum(offsets.values())
        consumers = [
            {"name": name, "next_offset": offsets[name], "lag": end - offsets[name]}
            for name in names
        ]
        return extent | {
            "topics": list(self.settings.topics),
            "max_age": self.settings.max_age,
            "max_size": self.settings.max_size,
            "error": self.log.stats().fault,
            "consumers": consumers,
        }

    async def read(self, client: Client, request: Read) -> Ok:
        if request.log_id not in (None, self.log.id):
            raise LogError(f"the log {self.name!r} has been deleted, and this one is new")
        if (name := request.consumer) is None:
            return self._start(client, request)
        async with self._turn:
            self._check_kept()
            before = self._consumers.by_name.get(name, Consumer(None, client.key, None))
            if before.owner not in (None, client.user.name) and not client.user.is_admin:
                raise NotAuthorized(
                    f"the consumer {name!r} belongs to another user; choose a name of your own"
                )
            if request.log_id is not None:
                self._check_holder(client, name)
            elif before.offset is not None:
                if not request.reads_on:
                    self._check_retained(name, before.offset)
                request.offset, request.time = before.offset, 0
            answer = self._start(client, request)
            after = Consumer(before.offset, client.key, before.owner or client.user.name)
            if self._consumers.by_name.get(name) != after:
                await self._disk.wait_for(lambda: self._consumers.save(name, after))
            if (
                (other := self._holders.pop(name, None))
                and other.outlet
                and other.key != client.key
            ):
                other.outlet.stop_reading(_evicted(name))
            if client in self._readers:
                self._holders[name] = client
            return answer

    async def commit(self, client: Client, request: Commit) -> None:
        async with self._turn:
            self._check_kept()
            if (name := self._readers.get(client)) is None:
                raise LogError("only a named consumer commits")
            self._check_holder(client, name)
            if request.offset > (end := self.log.stats().next_offset):
                raise LogError(f"there is no offset {request.offset - 1}: the next will be {end}")
            known = self._consumers.by_name.get(name)
            after = Consumer(request.offset, client.key, known.owner if known else client.user.name)
            await self._disk.wait_for(lambda: self._consumers.save(name, after))

    def forget(self, client: Client) -> None:
        if (name := self._readers.pop(client, None)) and self._holders.get(name) is client:
            del self._holders[name]

    async def dismiss_readers(self) -> None:
        async with self._turn:
            self._gone = f"the log {self.name!r} has been deleted"
            for client in self._readers:
                if client.outlet:
                    client.outlet.stop_reading(self._gone)

    def close(self) -> None:
        self.log.close()
        self._consumers.close()

    def _start(self, client: Client, request: Read) -> Ok:
        self._check_kept()
        if client.outlet is None:
            raise LogError("the reader has gone")
        offset = request.offset
        if isinstance(offset, str):
            start = self.log.stats().next_offset if offset == "latest" else None
        else:
            start = offset
        client.outlet.read_log(self.log, start, request.time, request.until, request.reads_on)
        self._readers[client] = request.consumer
        return Ok(offset=start, time=request.time, log_id=self.log.id)

    def _check_kept(self) -> None:
        if self._gone:
            raise LogError(self._gone)

    def _check_retained(self, name: str, offset: int) -> None:
        if offset < (first := self.log.stats().first_offset):
            raise LogError(
                f"retention has removed offset {offset}, where the consumer {name!r} would resume; "
                f"to go on from what is left (offset {first}), pass on_gap"
            )

    def _check_holder(self, client: Client, name: str) -> None:
        if name in self._consumers.by_name and self._consumers.by_name[name].holder != client.key:
            raise LogError(_evicted(name))


def _evicted(name: str) -> str:
    return f"another reader has taken over the consumer {name!r}; give each a name of its own"
