import pytest

from tests.support.shards import Sharded


@pytest.fixture
def make_sharded(listen, make_config, own, tmp_path):
    """Starts an embedded broker whose log "t" has these settings."""
    return lambda **settings: Sharded(listen, make_config, own, tmp_path / "data", **settings)


@pytest.fixture
def sharded(make_sharded):
    return make_sharded()
