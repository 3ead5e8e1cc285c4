"""The query of the exchange feed example."""

import itertools

import pytest

import rbmq
import spark_connector
from examples.market import bars, xdp
from examples.market.gateway import Gateway


@pytest.mark.slow
def test_each_bar_is_published_once_through_a_restart_and_a_replayed_batch(spark, own, tmp_path):
    spark_connector.register(spark)
    config = rbmq.Config(broker={"data_dir": tmp_path / "data", "logs": bars.LOGS})
    address = own(rbmq.Broker("127.0.0.1:0", config=config)).address
    publisher = own(rbmq.Publisher(address))
    gateway, numbers = Gateway(publisher), itertools.count(1)

    def trade(time, price, volume):
        message = xdp.MESSAGE.pack(xdp.MESSAGE.size, 102, 7, time, price, volume)
        gateway.take(0, xdp.pack(102, next(numbers), time, [message]), 0)
        publisher.flush()

    def run_query():
        query = bars.query(spark, tmp_path / "checkpoint", address=address)
        query.trigger(availableNow=True).start().awaitTermination()
        return sorted(bars.read_bars(address, config))

    for price in (30, 4_000_000_000, 10, 20):
        trade(59_999, price, 5)
    trade(60_000, 7, 1)
    trade(120_000, 8, 1)
    first = ("bars.102.7", 0, 30, 4_000_000_000, 10, 20, 20, 4)
    assert run_query() == [first]

    # As if the driver had died after it wrote the bar, and before it noted that.
    commits = tmp_path / "checkpoint" / "commits"
    last = max(int(path.name) for path in commits.glob("[0-9]*"))
    for name in (f"{last}", f".{last}.crc"):
        (commits / name).unlink()
    trade(119_999, 9, 2)
    gateway.finish()
    rest = [("bars.102.7", 1, 7, 9, 7, 9, 3, 2), ("bars.102.7", 2, 8, 8, 8, 8, 1, 1)]
    assert run_query() == [first, *rest]
