"""Puts the parts of the context broker together, and runs them."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

import rbmq
from examples.context_broker.allow_list import AllowList
from examples.context_broker.api.app import make_runner
from examples.context_broker.api.call import Parts
from examples.context_broker.connection import OUTAGE, Connection
from examples.context_broker.matcher import Matcher
from examples.context_broker.store import Store
from examples.context_broker.term import new_term
from examples.context_broker.webhooks import Webhooks

RETRY_FOR = 24 * 60 * 60


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    connection: Connection,
    allowed: AllowList,
    retry_for: float = RETRY_FOR,
) -> AsyncIterator[None]:
    """Serves for as long as the block lasts. If a part fails, the block ends with its error."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        store = Store(connection, await enter(new_term(connection)))
        await store.load()
        matcher = Matcher(connection, store, await enter(connection.publisher("ngsi-webhooks")))
        await matcher.register()
        webhooks = Webhooks(await enter(connection.worker()), store, allowed, retry_for)
        searchers = stack.enter_context(ThreadPoolExecutor(4, "search"))
        runner = make_runner(Parts(store, webhooks, allowed, searchers))
        await runner.setup()
        try:
            async with asyncio.TaskGroup() as group:
                parts = store.term.last(), store.keep_short(), matcher.run(), webhooks.run()
                tasks = list(map(group.create_task, parts))
                try:
                    await web.SockSite(runner, listener, backlog=1024).start()
                    yield
                finally:
                    await runner.cleanup()
                for task in tasks:
                    task.cancel()
        except* (rbmq.Error, OSError) as errors:
            raise _first(errors) from None
        with contextlib.suppress(*OUTAGE):
            await webhooks.save()
