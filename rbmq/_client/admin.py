"""`Admin`: asks a broker for its statistics, and manages its logs."""

from collections.abc import Iterable
from typing import Any

from rbmq._client.base import Client
from rbmq._client.channel import Channel
from rbmq._wire import protocol
from rbmq._wire.encoding import check_pattern
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.protocol import CreateLog, DeleteLog, Document, Query, Request, check_name
from rocketnet._core import PATIENCE, ConfigLike, Stage, UsageError, resolve_config

_MOST_REQUEST_BYTES = 4000


class Admin(Client):
    """Results are dicts and lists, ready for JSON. `timeout` bounds the connect and each call."""

    _stage = Stage.RECEIVER
    _role = "admin"

    def __init__(
        self,
        address: str,
        *,
        config: ConfigLike = None,
        token: str | None = None,
        timeout: float | None = 10,
    ) -> None:
        self._timeout = PATIENCE if timeout == 0 else timeout
        self._make_session(address, resolve_config(config), None, token, None)
        self._connect(timeout)

    def stats(self) -> dict[str, Any]:
        """What `Broker.stats` gives."""
        stats: dict[str, Any] = self._query("stats")
        return stats

    def logs(self) -> list[dict[str, Any]]:
        """Each log's settings, offsets, size and consumers, in the order of their names."""
        logs: list[dict[str, Any]] = self._query("logs")
        return logs

    def create_log(
        self,
        name: str,
        topics: Iterable[str],
        *,
        max_age: float | str | None = None,
        max_size: int | str | None = None,
    ) -> None:
        """Keep every later message on those patterns. Doing the same again changes nothing."""
        check_name(name, "a log's name", optional=False)
        patterns = [topics] if isinstance(topics, str) else list(topics)
        for pattern in patterns:
            check_pattern(pattern)
        limits = LogSettings.read(max_age=max_age, max_size=max_size)
        request = CreateLog(name, patterns, limits.max_age, limits.max_size)
        if len(protocol.encode(request)) > _MOST_REQUEST_BYTES:
            raise UsageError(
                f"these patterns take over {_MOST_REQUEST_BYTES} bytes; use wildcards, "
                "or put the log in the broker's config"
            )
        self._ask(request)

    def delete_log(self, name: str) -> None:
        """Remove a log, with its messages and its consumers, for good."""
        check_name(name, "a log's name", optional=False)
        self._ask(DeleteLog(name))

    def close(self) -> None:
        """End its connection."""
        self._close(None)

    def _ask(self, request: Request) -> None:
        self._run(lambda channel: channel.call([request]), self._timeout)

    def _query(self, what: Document) -> Any:
        documents: list[Any] = []

        def fetch(channel: Channel) -> None:
            documents.append(channel.fetch(*channel.call([Query(what)])))

        self._run(fetch, self._timeout)
        return documents[-1]

    def _restore(self, channel: Channel) -> None:
        channel.call([self._hello])
