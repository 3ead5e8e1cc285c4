import logging
import random

import pytest

from tests.spark_connector.serving.stand_ins import LOGS, Executors, Query
from tests.support.logs import config_with_logs
from tests.support.nats import WithNats


@pytest.fixture
def start_broker(make_config, tmp_path, own):
    """`start_broker(**logs)` has the logs events, subs and out, with any settings given."""

    def start(broker=(), **logs):
        config = config_with_logs(
            make_config, tmp_path / "data", LOGS | logs, buffer_size="1MiB", **dict(broker)
        )
        return WithNats("127.0.0.1:0", config, own, tmp_path / "data")

    return start


@pytest.fixture
def mq(start_broker):
    return start_broker()


@pytest.fixture
def start_query(tmp_path, monkeypatch, own):
    def start(mq, seed=0, **options):
        return own(Query(mq, Executors(tmp_path, random.Random(seed), monkeypatch), **options))

    return start


@pytest.fixture
def reports(caplog):
    """`reports()` has the figures that the service has logged for each batch."""
    caplog.set_level(logging.INFO, "spark_connector")
    return lambda: [each.args for each in caplog.records if isinstance(each.args, dict)]
