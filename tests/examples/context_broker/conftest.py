import contextlib
import itertools

import pytest

from tests.examples.context_broker.support import Client, Receiver, Server

_services = (f"city{number}" for number in itertools.count())


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    with contextlib.closing(Server(f"--data-dir={folder}", "--allow=127.0.0.1")) as server:
        yield server


@pytest.fixture
def ngsi(server):
    """A client with a service of its own. Its subscriptions end with the test."""
    client = Client(server, next(_services))
    yield client
    for each in client.get("/v2/subscriptions", limit=1000):
        client.ok("DELETE", f"/v2/subscriptions/{each['id']}")


@pytest.fixture
def receiver(own):
    return own(Receiver())
