import pytest

from tests.support.disks import Disk, build_shim
from tests.support.logs import Killable, Logged, config_with_logs


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def log_config(make_config, data_dir):
    """`log_config({"t": {"max_size": 1000}}, max_staged=...)` writes a config for `data_dir`."""
    return lambda *logs, **broker: config_with_logs(make_config, data_dir, *logs, **broker)


@pytest.fixture
def make_logged(listen, log_config, own, data_dir):
    """Starts an embedded broker, with the arguments of `log_config`."""
    return lambda *logs, **broker: Logged(listen, log_config(*logs, **broker), own, data_dir)


@pytest.fixture
def logged(make_logged):
    """Like `mq`, with the log "t", which keeps "t" and "t.>"."""
    return make_logged()


@pytest.fixture
def make_killable(listen, log_config, own, spawn):
    """Starts a broker in a process of its own, with the arguments of `log_config`."""
    return lambda *logs, **broker: Killable(listen, log_config(*logs, **broker), own, spawn)


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    return build_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def disk(shim, tmp_path, monkeypatch):
    """The disk under the brokers of `make_killable`."""
    return Disk(shim, tmp_path / "mishaps", monkeypatch)
