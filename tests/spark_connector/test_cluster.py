"""Jobs under spark-submit, with executors in processes of their own."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest

import rbmq
from examples.alerts.rules import read_flights
from examples.flights.source import write_files
from tests.support.brokers import serve
from tests.support.spark_jobs import SLOW, Job
from tests.support.waiting import WAIT, until

pytestmark = [pytest.mark.slow, pytest.mark.tcp_only]

FLIGHTS = 336_776
HERE = Path(__file__).parent


@pytest.mark.timeout(3 * SLOW)
def test_all_flights_reach_the_log_once_though_a_task_the_broker_and_the_driver_die(
    tmp_path, listen, make_config, spawn, own
):
    (tmp_path / "in").mkdir()
    write_files(tmp_path / "in")
    files = [path.read_bytes().splitlines()[1:] for path in (tmp_path / "in").iterdir()]
    config = make_config(broker={"data_dir": str(tmp_path / "data"), "logs.flights.topics": [">"]})
    broker = spawn(serve, listen, config=config)
    address = broker.hear()

    def kill_and_restart(broker):
        broker.kill()
        broker = spawn(serve, address, config=config)
        assert broker.hear() == address
        return broker

    def logged():
        with rbmq.Admin(address) as admin:
            return admin.logs()[0]["next_offset"]

    job = own(Job(HERE / "cluster_job.py", tmp_path, address))
    job.reach("amid a task")
    assert int((tmp_path / "staged in vain").read_text()) > 10_000
    assert len(job.executors()) == 2
    broker = kill_and_restart(broker)
    job.go_on("amid a task")
    job.reach("before commit 0")
    broker = kill_and_restart(broker)
    assert logged() == 0
    job.go_on("before commit 0", "after commit 0")
    job.reach("after commit 0")
    first = logged()
    assert first in {sum(map(len, four)) for four in itertools.combinations(files, 4)}
    job.reach("before commit 1")
    job.close()
    assert logged() == first

    job = own(Job(HERE / "cluster_job.py", tmp_path, address))
    job.reach("after commit 1")
    job.close()
    assert not (tmp_path / "checkpoint" / "commits" / "1").exists()
    second = logged() - first
    broker = kill_and_restart(broker)

    job = own(Job(HERE / "cluster_job.py", tmp_path, address))
    job.go_on("before commit 2", "after commit 2")
    job.finish()
    assert f"left out the {second:,} rows of batch 1" in job.output

    assert logged() == FLIGHTS
    with rbmq.Subscriber(address, ">", log="flights", start="earliest") as reader:
        messages = [reader.receive(WAIT) for _ in range(FLIGHTS)]
    assert Counter(m.data for m in messages) == Counter(line for file in files for line in file)
    assert Counter(m.topic for m in messages) == {
        "flights.EWR": 120_835,
        "flights.JFK": 111_279,
        "flights.LGA": 104_662,
    }
    until(lambda: not any((tmp_path / "data" / "stages").iterdir()))


@pytest.mark.timeout(2 * SLOW)
def test_match_finds_the_late_flights_on_two_executors(tmp_path, own):
    flights = read_flights()[["carrier", "dep_delay"]]
    flights.to_csv(tmp_path / "flights.csv", index=False)
    own(Job(HERE / "match_job.py", tmp_path)).finish()
    assert json.loads((tmp_path / "counts.json").read_text()) == {
        "late": 26_581,
        "united": int((flights.carrier == "UA").sum()),
    }
