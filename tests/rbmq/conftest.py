import asyncio
import contextlib

import pytest
import pytest_asyncio
import uvloop

from tests.support.brokers import LIMIT, SMALL_BUFFER, Embedded
from tests.support.tasks import AsyncClients
from tests.support.waiting import SILENCE


def pytest_asyncio_loop_factories():
    return {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def small_config(make_config):
    return make_config(buffer_size=SMALL_BUFFER)


@pytest.fixture
def impatient(make_config):
    return make_config(buffer_size=SMALL_BUFFER, peer_timeout=SILENCE)


@pytest.fixture
def mq(listen, small_config, own):
    """An embedded broker whose buffers, and whose clients' buffers, fill quickly."""
    return Embedded(listen, small_config, own)


@pytest.fixture
def limited(listen, make_config, own):
    """Like `mq`, with messages of at most `LIMIT` bytes."""
    config = make_config(buffer_size=SMALL_BUFFER, broker={"max_message_size": LIMIT})
    return Embedded(listen, config, own)


@pytest.fixture
def sub(mq):
    """A subscriber to every topic."""
    return mq.subscriber(">")


@pytest.fixture
def pub(mq, sub):
    """A publisher to which `sub` listens from the start."""
    return mq.publisher()


@pytest_asyncio.fixture
async def aio(mq):
    """The asyncio clients of `mq`. An error in one of the loop's callbacks fails the test."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    async with contextlib.aclosing(AsyncClients(mq.address, mq.config)) as clients:
        yield clients
    assert errors == []
