"""The service under spark-submit, with executors in processes of their own."""

import contextlib
import itertools
import json
import random
import sqlite3
from collections import defaultdict
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

from examples.alerts.rules import make_rules, read_flights
from tests.spark_connector.serving.stand_ins import everything, matches_by_id
from tests.support.resources import readings
from tests.support.spark_jobs import SLOW, Job
from tests.support.waiting import WAIT, until

pytestmark = [pytest.mark.slow, pytest.mark.tcp_only]

SUBSCRIPTIONS, FLIGHTS = 100_000, 336_776


class Service(Job):
    def __init__(self, folder, mq, *bounds, **options):
        script = Path(__file__).with_name("service_job.py")
        (folder / "batches").write_text("")
        super().__init__(script, folder, mq.address, *map(str, bounds), **options)

    def batches(self):
        assert self._process.poll() is None, self.output
        return list(map(json.loads, (self._folder / "batches").read_text().split("\n")[:-1]))

    def events(self):
        return sum(each["events"] for each in self.batches())

    def ask_for(self, executors):
        (self._folder / "wish").write_text(str(executors))
        (self._folder / "wish").rename(self._folder / "executors")

    def run_until(self, condition, feed):
        """Feeds it for one batch after another, until a batch meets the condition."""
        for _ in range(100):
            seen = len(self.batches())
            feed()
            until(lambda seen=seen: any(each["events"] for each in self.batches()[seen:]), SLOW)
            if condition(self.batches()[-1]):
                return
        pytest.fail(f"the last batch was {self.batches()[-1]}\n{self.output}")


class Feed:
    """Publishes the flights in their order, and amid them changes that concern the next days."""

    def __init__(self, mq):
        self.flights = read_flights()
        self._rules = list(make_rules(self.flights, SUBSCRIPTIONS))
        table = pa.Table.from_pandas(self.flights, preserve_index=False)
        self._rows = table.append_column("value", pa.array(map(str, range(FLIGHTS))))
        self._pub, self._dice, self.sent = mq.publisher(), random.Random(20), 0
        self._ids_of_day = defaultdict(list)
        for id in range(SUBSCRIPTIONS):
            month, day = self._dice.randint(1, 12), self._dice.randint(1, 31)
            self._ids_of_day[month, day].append(id)
            self._subscribe(id, self._rules[id], month, day)
        self._pub.publish("subs.broken", "dep_delay >> 1")

    def send(self, count):
        stop = min(FLIGHTS, self.sent + count)
        for start in range(self.sent, stop, 250):
            rows = self._rows[start : min(stop, start + 250)]
            month, day = rows["month"][0].as_py(), rows["day"][0].as_py()
            for id in self._dice.sample(self._ids_of_day[month, day], 10):
                if (kind := self._dice.randrange(3)) == 0:
                    self._pub.publish(f"subs.{id}", "")
                else:
                    rule = self._rules[id] if kind == 1 else self._dice.choice(self._rules)
                    self._subscribe(id, rule, month, day + self._dice.randrange(2))
            self._pub.publish_arrow(rows, topic="events.all", header_columns=self.flights.columns)
            if self._dice.random() < 0.7:
                self._pub.flush(WAIT)
        self._pub.flush(WAIT)
        self.sent = stop

    def _subscribe(self, id, rule, month, day):
        where = f"month = :month AND day = :day AND ({rule})"
        self._pub.publish(f"subs.{id}", where, {"month": month, "day": day})


def plainly_evaluated(mq, flights):
    """SQLite runs each version of each filter over the flights that were appended in its time."""
    with mq.reader(log="events", end="latest") as reader:
        appended = reader.read_all()["timestamp"][:FLIGHTS].cast(pa.int64()).to_numpy()
    versions, expected = defaultdict(list), defaultdict(list)
    for change in everything(mq, "subs"):
        versions[change.topic.removeprefix("subs.")].append(change)
    del versions["broken"], versions["last"]
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("PRAGMA case_sensitive_like = ON")
        flights.assign(appended=appended).to_sql("flights", database, index_label="number")
        database.execute("CREATE INDEX by_day ON flights (month, day)")
        for id, changes in versions.items():
            times = [round(each.timestamp.timestamp() * 1e6) for each in changes] + [2**62]
            for change, (since, before) in zip(changes, itertools.pairwise(times), strict=True):
                query = (
                    f"SELECT number FROM flights WHERE {change.data.decode() or 'FALSE'} "
                    f"AND appended >= {since} AND appended < {before} ORDER BY number"
                )
                for (number,) in database.execute(query, change.headers):
                    expected[id].append(b"%d" % number)
    return expected


def is_at_work(executor, mq):
    """Whether one of its Python workers has a connection to the broker."""
    port = int(mq.address.rpartition(":")[2])
    sockets = readings(psutil.Process.net_connections, executor.children(recursive=True))
    return any(each.raddr and each.raddr.port == port for some in sockets.values() for each in some)


def has_executors(count):
    return lambda batch: batch["executors"] == count


@pytest.mark.timeout(4 * SLOW)
def test_the_flights_give_the_plain_matches_through_rescaling_and_killed_processes(
    mq, tmp_path, own
):
    feed = Feed(mq)
    service = own(Service(tmp_path, mq, cluster="3,1,1024"))

    def serve(count):
        """Waits for all, so that the last batch is not one that began earlier."""
        feed.send(count)
        until(lambda: service.events() == feed.sent, SLOW)

    service.ask_for(2)
    service.run_until(has_executors(2), lambda: serve(1000))
    assert "the subscription 'broken' matches nothing" in service.output
    for count in (3, 1, 2):
        service.ask_for(count)
        service.run_until(has_executors(count), lambda: serve(1000))
        service.run_until(lambda batch: batch["sent"] < 2000, lambda: serve(5000))
        assert service.batches()[-1]["slices"] == count

    until(lambda: len(service.executors()) == 2)
    victim, seen = service.executors()[0], len(service.batches())
    feed.send(50_000)
    until(lambda: is_at_work(victim, mq), SLOW)
    victim.kill()
    service.run_until(has_executors(2), lambda: serve(5000))
    assert any(each["sent"] > 20_000 for each in service.batches()[seen:])

    (tmp_path / "hang").touch()
    feed.send(20_000)
    service.reach("committed")
    service.close()
    feed.send(FLIGHTS // 2)
    service = own(Service(tmp_path, mq, 1, 1, cluster="1,2,2048"))
    until(service.batches, SLOW)
    assert "an earlier run committed that batch" in service.output
    feed.send(FLIGHTS)
    with mq.publisher() as pub:
        pub.publish("subs.last", "last")
        pub.flush(WAIT)
        pub.publish("events.last", "", {"last": True})
    with mq.reader("out.last", log="out") as reader:
        reader.receive(SLOW)
    service.close()

    found, expected = matches_by_id(mq), plainly_evaluated(mq, feed.flights)
    del found["last"]
    assert sum(map(len, expected.values())) > 150_000
    assert found == expected


@pytest.mark.timeout(4 * SLOW)
def test_it_adds_an_executor_while_it_is_behind_and_removes_it_once_it_is_idle(mq, tmp_path, own):
    pub = mq.publisher()
    # No index helps with these, so the executors have all the work.
    pub.publish_batch((f"subs.{number}", f"text LIKE '%{number}!%'") for number in range(2000))
    service = own(Service(tmp_path, mq, 1, 2))
    sent = 0

    def keep_behind():
        nonlocal sent
        count = max(0, service.events() + 200_000 - sent)
        pub.publish_many("events.x", [b""] * count, {"text": "a" * 50})
        pub.flush(WAIT)
        sent += count

    until(lambda: "going from 2 executors to 1" in service.output, SLOW)
    until(lambda: len(service.executors()) == 1)
    service.run_until(has_executors(1), keep_behind)
    service.run_until(has_executors(2), keep_behind)
    until(lambda: service.output.count("going from 2 executors to 1") == 2, SLOW)
    until(lambda: len(service.executors()) == 1)
    assert service.output.count("going from 1 executors to 2") == 1
