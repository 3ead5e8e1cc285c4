"""A backup through any broker has all of a cluster's logs, in the form of a lone broker's."""

import shutil
import signal
import threading

import pytest

import rbmq
from rbmq._client import backup
from rbmq.broker._logs.backups import Snapshot
from tests.support.jobs import expect_no_job, finish, queue_jobs
from tests.support.logs import LogClients, Logged, config_with_logs
from tests.support.owner import Owner
from tests.support.readers import expect_stored, store
from tests.support.vantages import Vantages
from tests.support.waiting import WAIT, background, until

slow = pytest.mark.slow
# More than the streams from a leader to an admin hold.
MESSAGES, SIZE = 100, 50_000


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with Owner() as own:
        yield start_cluster(own, in_process=True)


@pytest.fixture
def mq(cluster, own):
    return Vantages(cluster, own)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def restore(listen, make_config, own):
    return lambda folder: Logged(listen, config_with_logs(make_config, folder, {}), own, folder)


@pytest.fixture
def held(monkeypatch):
    """`held(admin, folder)` starts a backup that stands still until `held.go_on` is set."""
    begun, go_on = threading.Event(), threading.Event()

    def receive_later(*arguments):
        begun.set()
        assert go_on.wait(WAIT)
        backup.receive_files(*arguments)

    def start(admin, folder):
        future = background(admin.backup, folder)
        assert begun.wait(WAIT)
        return future

    monkeypatch.setattr("rbmq._client.admin.receive_files", receive_later)
    start.go_on = go_on
    yield start
    go_on.set()


def fill(mq):
    """The log "t", with a consumer and a group, and the log "s" in four shards."""
    mq.admin().create_log("s", ["s.>"], shards=4, copies=2, max_age="1d")
    queue_jobs(mq, range(40), lambda number: f"s.{number}")
    store(mq.publisher(), range(MESSAGES), size=SIZE)
    mq.reader(consumer="c").commit(9, timeout=WAIT)
    with mq.worker() as worker:
        worker.receive(WAIT).reject("no good")
        worker.receive(WAIT).ack()
    with mq.worker(log="s") as worker:
        return set(finish(worker, 10))


def expect_all(mq, done):
    expect_stored(mq.reader(consumer="c"), range(10, MESSAGES), SIZE)
    assert [(job.offset, job.reason) for job in mq.dead_jobs()] == [(0, "no good")]
    assert mq.worker().receive(WAIT).offset == 2
    assert (mq.entry("s")["shards"], mq.entry("s")["max_age"]) == (4, 86400)
    worker = mq.worker(log="s")
    assert set(finish(worker, 30)) == set(range(40)) - done
    expect_no_job(worker)


def await_no_snapshot(cluster):
    brokers = [each for each in cluster.brokers if each.is_running]
    until(lambda: not any(list(each.data_dir.glob("logs/.*.deleted")) for each in brokers))


@pytest.mark.parametrize("role", ["outsider", pytest.param("leader", marks=slow)])
def test_a_lone_broker_starts_on_a_backup_that_was_taken_through_any_broker(
    mq, role, folder, restore
):
    done = fill(mq)
    mq.at(role).admin().backup(folder)
    assert [each.name for each in folder.iterdir()] == ["logs"]
    names = sorted(each.name for each in (folder / "logs").iterdir())
    assert names == ["s", "s@1", "s@2", "s@3", "t"]
    expect_all(restore(folder), done)
    await_no_snapshot(mq.cluster)


@slow
def test_a_backup_joins_a_new_cluster_and_is_copied_there(mq, folder, make_cluster, own):
    done = fill(mq)
    mq.admin().backup(folder)
    new = make_cluster(0)
    first = new.make()
    shutil.copytree(folder, first.data_dir)
    new.brokers.append(first.start())
    new.start(2)
    for log in ("s", "t"):
        new.admin().update_log(log, copies=3)
    until(lambda: all(len(each["in_sync"]) == 3 for each in new.shards()))
    first.kill()
    expect_all(LogClients(new.brokers[1].address, new.config, own), done)


@slow
def test_a_backup_leaves_out_the_log_that_has_the_stages(mq, folder, restore):
    assert mq.commit(0, mq.stage([b"a", b"b"]))
    mq.admin().backup(folder)
    assert [each.name for each in (folder / "logs").iterdir()] == ["t"]
    assert restore(folder).payloads() == [b"a", b"b"]


@slow
def test_all_the_places_in_a_cluster_are_taken_before_any_messages(
    mq, folder, restore, monkeypatch
):
    mq.admin().create_log("s", ["s.>"], shards=6, copies=2)
    steps, take_places, take_messages = [], Snapshot.take_places, Snapshot.take_messages

    async def note_places(snapshot, logs):
        await take_places(snapshot, logs)
        steps.append("places")

    async def note_messages(snapshot, logs):
        steps.append("messages")
        await take_messages(snapshot, logs)

    monkeypatch.setattr(Snapshot, "take_places", note_places)
    monkeypatch.setattr(Snapshot, "take_messages", note_messages)
    mq.admin().backup(folder)
    leaders = len(steps) // 2
    assert leaders > 1
    assert steps == leaders * ["places"] + leaders * ["messages"]


@slow
def test_a_backup_has_nothing_that_is_not_committed(make_cluster, own, folder, restore):
    mq = Vantages(make_cluster(2), own)
    store(pub := mq.publisher(), range(3))
    size = mq.entry()["bytes"]
    mq.brokers["follower"].send(signal.SIGSTOP)
    pub.publish("t", bytes(SIZE))
    files = (mq.brokers["leader"].data_dir / "logs" / "t").glob
    until(lambda: any(each.stat().st_size > size + SIZE for each in files("*.log")))
    mq.admin().backup(folder)
    assert restore(folder).entry()["next_offset"] == 3


@slow
def test_a_backup_fails_whole_when_a_leader_dies_under_it(make_cluster, own, folder, held):
    mq = Vantages(make_cluster(), own)
    store(mq.publisher(), range(3 * MESSAGES), size=SIZE)
    backing_up = held(mq.at("outsider").admin(), folder)
    mq.brokers["leader"].kill()
    held.go_on.set()
    with pytest.raises(rbmq.LogError, match=f"broken off: the broker {mq.brokers['leader'].id}"):
        backing_up.result(WAIT)
    assert not folder.exists()


@slow
def test_an_admin_that_goes_frees_the_snapshots_on_all_leaders(mq, folder, held):
    store(mq.publisher(), range(3 * MESSAGES), size=SIZE)
    backing_up = held(admin := mq.at("outsider").admin(), folder)
    assert list(mq.brokers["leader"].data_dir.glob("logs/.*.deleted"))
    admin.close()
    await_no_snapshot(mq.cluster)
    held.go_on.set()
    with pytest.raises(rbmq.Closed):
        backing_up.result(WAIT)


@slow
def test_a_backup_is_refused_while_a_shard_has_no_leader(make_cluster, own, folder):
    mq = Vantages(make_cluster(2), own, copies=1)
    mq.brokers["leader"].stop()
    admin = own(rbmq.Admin(mq.brokers["outsider"].address, config=mq.config, timeout=8))
    with pytest.raises(TimeoutError, match="cannot take a backup now: the log 't' has 0"):
        admin.backup(folder)
    assert not folder.exists()
