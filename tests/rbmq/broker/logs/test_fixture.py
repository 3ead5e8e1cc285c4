"""A data directory in each version of the disk format, which every later release must open.

Never write one again. A release with a new format adds its own beside the others, with
`python -m tests.rbmq.broker.logs.test_fixture tests/rbmq/broker/logs/fixtures/v6`.
"""

import datetime
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import rbmq
from rbmq._connector.staging import Staged, id_of
from tests.support.brokers import numbered
from tests.support.jobs import queue_jobs, take
from tests.support.log_files import files_of, parse, parse_index
from tests.support.logs import Logged, flush_each
from tests.support.owner import Owner
from tests.support.tenants import As, tenants_in
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only

FIXTURES = Path(__file__).with_name("fixtures")
VERSIONS = sorted({"v1", "v2", "v3", "v4", "v5", *(path.name for path in FIXTURES.glob("v*"))})
SETTINGS = {
    "events": {"topics": ["events", "events.>", "audit.*"], "max_age": None, "max_size": None},
    "orders": {"topics": ["orders.>"], "max_age": None, "max_size": 32 << 10},
}
HEADERS = {"text": "grüß", "bytes": b"\0\r\n\xff", "int": -(2**63), "float": 0.1, "bool": True}
# Topics, payloads and headers. Each log's row comes from a stage, as a batch of a writer that has
# the log's name. The mark of the first is in a batch, and that of the second in a file's header.
MESSAGES = {
    "events": [
        ("events", b"", {}),
        # The index has no entry for the first 64 KiB of a file.
        ("events.é", bytes(64 << 10), {}),
        ("audit.login", b"every type of header", HEADERS),
        ("events.row", b"staged", {}),
    ],
    "orders": [
        ("orders.row", b"staged", {}),
        *((f"orders.{n % 3}", bytes([n]) * 101 * n, {"n": n}) for n in range(16)),
    ],
}
BATCH = 7
COMMITTED = 9
# A topic's shard is part of the format.
SHARDS = {f"split.{number}": shard for number, shard in enumerate([0, 0, 0, 0, 1, 1, 1, 1])}
WAITING = [b"staged, and", b"not committed"]


def commit_row(mq, log, batch, run):
    staged = mq.stage([b"staged"], f"{log}.row", id_of(log))
    return mq.commit(batch, staged, run=run, writer=id_of(log))


def leave_jobs(mq):
    """Its jobs are redriven, done, dead, delayed, tried once and untouched, in that order."""
    mq.admin().create_log("jobs", ["jobs.>"], until_done=True)
    queue_jobs(mq, range(6), "jobs.x")
    with mq.worker(log="jobs") as worker:
        redriven, done, dead, delayed, _ = take(worker, 5)
        redriven.reject()
        worker.flush(WAIT)
        mq.admin().redrive("jobs", "g")
        done.ack()
        dead.reject("grüß")
        delayed.retry(0.5)


def as_tenant(data_dir, folder, own):
    config = rbmq.Config(broker={"data_dir": data_dir} | tenants_in(folder, acme={}))
    return As("acme", own(rbmq.Broker("127.0.0.1:0", config=config)).address, None, own)


def write_fixture(folder):
    """Makes `data`, and `facts.json` for what differs each time: ids, times and a stage's name."""
    data_dir = folder / "data"
    data_dir.mkdir(parents=True)
    with Owner() as own:
        mq = Logged("127.0.0.1:0", rbmq.Config(broker={"data_dir": str(data_dir)}), own, data_dir)
        admin, pub = mq.admin(), mq.publisher()
        for log, messages in MESSAGES.items():
            admin.create_log(log, **SETTINGS[log])
            for topic, payload, headers in messages:
                if topic.endswith(".row"):
                    commit_row(mq, log, BATCH, "first run")
                else:
                    pub.publish(topic, payload, headers=headers)
                    pub.flush(WAIT)
        mq.reader(log="orders", consumer="billing").commit(COMMITTED)
        mq.reader(log="orders", consumer="idle")
        leave_jobs(mq)
        admin.create_log("split", ["split.>"], shards=2)
        pub.publish_batch((topic, b"") for topic in SHARDS)
        pub.flush(WAIT)
        facts = {
            "ids": {entry["name"]: entry["id"] for entry in admin.logs()},
            "times": {log: [m.timestamp.isoformat() for m in mq.messages(log)] for log in MESSAGES},
            "stage": mq.stage(WAITING, "events.waiting"),
        }
    with Owner() as own:
        acme = as_tenant(data_dir, Path(own.enter_context(tempfile.TemporaryDirectory())), own)
        acme.admin().create_log("t", ["t"])
        with acme.publisher() as pub:
            for ttl in (1e-6, 100 * 365 * 86400):
                pub.publish("t", b"", HEADERS, ttl=ttl, urgent=True)
        facts["ids"]["acme:t"] = acme.admin().logs()[0]["id"]
    (folder / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


def typed(topic, payload, headers):
    return topic, payload, {name: (type(value), value) for name, value in headers.items()}


def times_in(facts, log):
    return [datetime.datetime.fromisoformat(text) for text in facts["times"][log]]


@pytest.fixture(params=VERSIONS)
def fixture(request):
    return FIXTURES / request.param


@pytest.fixture
def facts(fixture):
    return json.loads((fixture / "facts.json").read_text())


@pytest.fixture
def mq(fixture, data_dir, make_logged):
    """A broker on a copy, with no log in its config."""
    shutil.copytree(fixture / "data", data_dir)
    return make_logged({})


def test_the_logs_have_their_settings_and_ids(mq, facts):
    entries = {entry["name"]: entry for entry in mq.admin().logs()}
    assert entries.keys() == facts["ids"].keys() >= SETTINGS.keys()
    for log, settings in SETTINGS.items():
        expected = settings | {"id": facts["ids"][log], "error": None}
        assert {key: entries[log][key] for key in expected} == expected


@pytest.mark.parametrize("log", MESSAGES)
def test_every_message_is_there_with_its_offset_and_time(mq, facts, log):
    messages = mq.messages(log)
    assert [typed(m.topic, m.data, m.headers) for m in messages] == [
        typed(*each) for each in MESSAGES[log]
    ]
    assert [(m.offset, m.timestamp) for m in messages] == list(enumerate(times_in(facts, log)))


@pytest.mark.parametrize("log", MESSAGES)
def test_a_reader_starts_at_any_offset_or_time(mq, facts, log):
    for offset, time in enumerate(times_in(facts, log)):
        for start in (offset, time):
            with mq.reader(log=log, start=start) as reader:
                assert reader.receive(timeout=WAIT).offset == offset


def test_a_consumer_resumes_after_its_commit_and_commits_again(mq, fixture):
    # Version 1 stored no place before the first commit.
    listed = ["billing"] if fixture.name == "v1" else ["billing", "idle"]
    assert [each["name"] for each in mq.entry("orders")["consumers"]] == listed
    assert mq.reader(log="orders", consumer="idle").receive(timeout=WAIT).offset == 0
    for offset in (COMMITTED + 1, COMMITTED + 2):
        with mq.reader(log="orders", consumer="billing") as reader:
            assert reader.receive(timeout=WAIT).offset == offset
            reader.commit(offset)
        mq.restart()


@pytest.mark.parametrize("fixture", VERSIONS[2:], indirect=True)
def test_a_group_goes_on_where_it_was(mq):
    assert mq.entry("jobs")["until_done"]
    (dead,) = mq.dead_jobs(log="jobs")
    assert (dead.topic, dead.data, dead.attempt, dead.reason) == ("jobs.x", b"2", 1, "grüß")
    jobs = take(mq.worker(log="jobs"), 4)
    assert {int(job.data): job.attempt for job in jobs} == {0: 1, 3: 2, 4: 2, 5: 1}


@pytest.mark.parametrize("fixture", VERSIONS[3:], indirect=True)
def test_each_topic_stays_in_its_shard(mq):
    with mq.publisher() as pub:
        pub.publish_batch((topic, b"") for topic in SHARDS)
    found = sorted((m.topic, m.shard) for m in mq.reader(log="split", end="latest"))
    assert found == sorted([*SHARDS.items()] * 2)


@pytest.mark.parametrize("fixture", VERSIONS[4:], indirect=True)
def test_a_tenant_has_its_log_and_each_message_its_expiry(fixture, data_dir, tmp_path, own):
    shutil.copytree(fixture / "data", data_dir)
    reader = as_tenant(data_dir, tmp_path, own).reader(end="latest")
    assert [(message.offset, message.headers) for message in reader] == [(1, HEADERS)]


def test_a_restore_from_before_an_upgrade_is_noticed(mq, fixture, data_dir):
    reader = mq.reader(log="events", start="latest")
    with mq.publisher() as pub:
        flush_each(pub, [0], "events")
    reader.receive(WAIT)
    mq.broker.close()
    shutil.rmtree(data_dir)
    shutil.copytree(fixture / "data", data_dir)
    mq.restart()
    with pytest.raises(rbmq.LogError, match="has gone back"):
        reader.receive(WAIT)


@pytest.mark.parametrize("log", MESSAGES)
def test_a_replay_of_the_last_batch_does_nothing_and_the_next_is_added(mq, log):
    assert commit_row(mq, log, BATCH, "second run") is False
    assert mq.entry(log)["next_offset"] == len(MESSAGES[log])
    assert commit_row(mq, log, BATCH + 1, "second run") is True
    assert mq.payloads(log)[len(MESSAGES[log]) :] == [b"staged"]


def test_a_stage_that_was_waiting_can_be_committed(mq, facts):
    assert mq.commit(0, Staged(*facts["stage"]))
    assert mq.payloads("events")[len(MESSAGES["events"]) :] == WAITING


@pytest.mark.parametrize("log", MESSAGES)
def test_appends_go_on(mq, log):
    with mq.publisher() as pub:
        flush_each(pub, range(8), f"{log}.new")
    mq.restart()
    old = [payload for _, payload, _ in MESSAGES[log]]
    assert mq.payloads(log) == old + [numbered(n) for n in range(8)]


def test_version_1_is_as_the_manual_says():
    logs = FIXTURES / "v1" / "data" / "logs"
    files = {log: [parse(path) for path in files_of(logs / log)] for log in MESSAGES}
    batches = {log: [batch for file in files[log] for batch in file.batches] for log in MESSAGES}
    for log, messages in MESSAGES.items():
        records = [record for batch in batches[log] for record in batch.records]
        assert [(each.topic, each.data, each.headers) for each in records] == messages
        stored = json.loads((logs / log / "log.json").read_text())
        assert stored == {"version": 1, **SETTINGS[log]}
    *_, indexed, row, commit = batches["events"]
    (path,) = files_of(logs / "events")
    assert parse_index(path) == [(indexed.offset, indexed.time, indexed.start)]
    assert (row.mark, commit.records) == (None, [])
    assert commit.mark[:2] == (int(id_of("events"), 16), BATCH)
    assert len(files["orders"]) > 2
    assert files["orders"][-1].marks[-1][:2] == (int(id_of("orders"), 16), BATCH)


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
