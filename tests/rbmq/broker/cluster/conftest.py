import pytest
import pytest_asyncio
import uvloop

from examples.local_cluster import Etcd
from tests.support.members import Parts


def pytest_asyncio_loop_factories():
    """The broker's."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def own_etcd(tmp_path):
    """For a test that stops or empties it."""
    with Etcd(tmp_path / "etcd") as server:
        yield server.start()


@pytest_asyncio.fixture
async def parts(etcd, tmp_path):
    async with Parts(etcd, tmp_path) as made:
        yield made
