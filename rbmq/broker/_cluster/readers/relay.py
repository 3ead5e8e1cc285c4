"""A client that the leader of its shard serves, through this broker."""

import asyncio
from collections.abc import Iterable, Iterator

from rbmq._wire.control import Request
from rbmq._wire.protocol import INBOX, Hello, Ok, Subscribe, Where
from rbmq.broker._asker import Asker
from rbmq.broker._client import Client
from rbmq.broker._cluster.readers.splice import Splice
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._dispatcher import LoopDispatcher

# In characters of a filter, for each of which JSON may take six bytes.
_PIECE = 640
# Requests in flight: well inside the window for control messages.
_PIPELINE = 128


class Relay:
    """The leader has `upstream` as a client's connection. When that ends, so does the client's."""

    def __init__(self, client: Client, upstream: Wire, dispatcher: LoopDispatcher) -> None:
        self._client = client
        self._splice = Splice(client.link, upstream.link, INBOX)
        self._asker = Asker(upstream.detach(), dispatcher, self._lose)

    async def introduce(self, hello: Hello, selection: Iterable[tuple[str, str | None]]) -> None:
        """Tells the leader what the client has said so far."""
        requests = [hello, *_requests_for(selection), *_pieces_of(self._client.where)]
        for start in range(0, len(requests), _PIPELINE):
            await self._asker.call(*requests[start : start + _PIPELINE])

    async def call(self, request: Request) -> Ok:
        return await self._asker.call(request)

    def close(self, fault: str | None) -> None:
        """Without a `fault`, the leader hears a goodbye, and does not expect the client back."""
        self._asker.close(fault)
        self._splice.close()

    def _lose(self, cause: Exception) -> None:
        self.close(f"the connection to the log's leader has ended: {cause}")
        # After an answer that came before the end has been passed on.
        asyncio.get_running_loop().call_soon(self._client.link.close, self._asker.ending)


def _requests_for(selection: Iterable[tuple[str, str | None]]) -> Iterator[Request]:
    for pattern, where in selection:
        yield from _pieces_of(where or "")
        yield Subscribe(pattern, where=None if where is None else "")


def _pieces_of(where: str) -> Iterator[Where]:
    return (Where(where[start : start + _PIECE]) for start in range(0, len(where), _PIECE))
