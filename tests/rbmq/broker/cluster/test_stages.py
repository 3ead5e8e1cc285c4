"""Exactly-once batches in a cluster, whichever broker takes them, and whichever dies."""

import contextlib
import itertools
import random
import signal

import pytest

import rbmq
from rbmq._connector.staging import Committer, Staged, id_of
from rbmq._wire.admin_requests import Apply, Include
from tests.support.batches import (
    LARGE,
    abandon_midway,
    count_rows,
    expect_rows,
    publish_rows,
    stage_rows,
)
from tests.support.brokers import SMALL_BUFFER
from tests.support.disks import Disk, build_shim
from tests.support.inboxes import numbers_of
from tests.support.log_files import files_of
from tests.support.logs import LogClients, Logged, config_with_logs
from tests.support.owner import Owner
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.tcp_only

STAGES = "~stages"
OTHER = id_of("query", "other")
MAX_STAGED = 4 << 20
_names = (f"log{number}" for number in itertools.count())


def through(cluster, *brokers):
    """Clients that try these brokers first."""
    addresses = [each.address for each in (*brokers, *cluster.brokers)]
    return LogClients(",".join(dict.fromkeys(addresses)), cluster.config, cluster._own)


def create_log(cluster, name="t", shards=3):
    with cluster.admin() as admin:
        admin.create_log(name, [f"{name}.>"], shards=shards)
    cluster.await_in_sync()
    return name


def decider_of(cluster):
    """The leader of the stages' log, once every copy could take over."""

    def find():
        entry = cluster.entry(STAGES)
        return len(entry["in_sync"]) == len(cluster.brokers) and entry["leader"]

    return cluster.broker(until(find))


def staged_bytes(cluster):
    """On the broker that has the most."""

    def size_of(broker):
        paths = [*files_of(broker.data_dir / "logs" / STAGES)]
        return sum(path.stat().st_size for path in paths)

    try:
        return max(map(size_of, cluster.brokers))
    except FileNotFoundError:
        return staged_bytes(cluster)


@pytest.fixture(scope="module")
def shared(start_cluster):
    with Owner() as own:
        yield start_cluster(own, in_process=True, broker={"max_staged": MAX_STAGED})


@pytest.fixture
def mq(shared, own):
    return LogClients(shared.address, shared.config, own)


@pytest.fixture
def log(shared):
    return create_log(shared, next(_names))


@pytest.fixture
def writer(log):
    return id_of(log)


def test_any_brokers_take_the_stages_and_the_commit(shared, mq, own, log, writer):
    each = [LogClients(broker.address, shared.config, own) for broker in shared.brokers]
    live = each[0].subscriber(f"{log}.>")
    other = stage_rows(mq, range(100, 110), log, OTHER)
    for batch, committer in enumerate(each):
        stage_rows(mq, range(200, 210), log, writer)
        numbers = range(30 * batch, 30 * batch + 30)
        stages = [
            stage_rows(e, numbers[10 * n : 10 * n + 10], log, writer) for n, e in enumerate(each)
        ]
        assert count_rows(mq, log) == 30 * batch
        assert committer.commit(batch, *stages, writer=writer) is True
        assert count_rows(mq, log) == 30 * batch + 30
    assert mq.commit(0, other, writer=OTHER) is True
    expect_rows(mq, [*range(90), *range(100, 110)], log)
    assert numbers_of([live.receive(WAIT) for _ in range(100)]) == [*range(90), *range(100, 110)]
    assert STAGES not in [entry["name"] for entry in mq.admin().logs()]


def test_the_rules_for_a_repeated_batch_hold(mq, log, writer):
    def commit(batch, **options):
        return mq.commit(batch, stage_rows(mq, [batch], log, writer), writer=writer, **options)

    assert commit(3) is True
    assert commit(3, run="second run") is False
    with pytest.raises(rbmq.LogError, match="in this run already"):
        commit(3)
    with pytest.raises(rbmq.LogError, match="batch 2 is older than batch 3"):
        commit(2, run="second run")
    assert commit(4, run="second run") is True
    expect_rows(mq, [3, 4], log)
    mq.admin().delete_log(log)
    mq.admin().create_log(log, [f"{log}.>"])
    assert commit(0) is True
    expect_rows(mq, [0], log)


def test_a_request_that_comes_again_late_adds_nothing_and_spares_later_stages(mq, log, writer):
    first = stage_rows(mq, [0], log, writer)
    requests = [Include(first.stage), Apply(writer, 0, id_of("run"), id_of("try"), first.topic, 1)]
    with Committer(mq.address, WAIT, config=mq.config) as committer:
        committer._run(lambda channel: channel.call(requests))
        second = stage_rows(mq, [1], log, writer)
        committer._run(lambda channel: channel.call(requests))
    assert mq.commit(1, second, writer=writer) is True
    expect_rows(mq, [0, 1], log)


def test_a_refused_batch_reaches_no_shard_and_its_stages_go(mq, log, writer):
    good = stage_rows(mq, range(400), log, writer)
    with pytest.raises(rbmq.LogError, match=r"does not keep the topic 'free\.0'"):
        mq.commit(0, good, stage_rows(mq, [0], "free", writer), writer=writer)
    with pytest.raises(rbmq.LogError, match=r"no log keeps the topic 'free\.0'"):
        mq.commit(0, stage_rows(mq, [0], "free", writer), writer=writer)
    with pytest.raises(rbmq.LogError, match="2 rows were staged, and the broker has 1"):
        mq.commit(0, stage_rows(mq, [0], log, writer)._replace(messages=2), writer=writer)
    assert mq.commit(0, stage_rows(mq, [1000], log, writer), writer=writer)
    with pytest.raises(rbmq.LogError, match="no longer staged"):
        mq.commit(1, good, writer=writer)
    expect_rows(mq, [1000], log)


def test_max_staged_stops_a_publisher_and_commits_free_every_disk(shared, mq, log, writer):
    first = stage_rows(mq, range(LARGE), log, writer)
    pub = mq.stager(OTHER)
    publish_rows(pub, range(LARGE // 2), log)
    with pytest.raises(rbmq.LogError, match="raise max_staged"):
        until(lambda: publish_rows(pub, [0], log) or pub.flush(WAIT))
    with contextlib.suppress(rbmq.LogError):  # if the refusal overtook its last row
        pub.close(WAIT)
    with pytest.raises(rbmq.LogError, match="raise max_staged"):
        mq.commit(1, Staged(pub.stage, LARGE // 2, f"{log}.0"), writer=OTHER)
    assert mq.commit(0, first, writer=writer)
    assert mq.commit(1, stage_rows(mq, range(LARGE, 2 * LARGE), log, writer), writer=writer)
    expect_rows(mq, range(2 * LARGE), log)
    until(lambda: staged_bytes(shared) < 1 << 20)
    until(lambda: not any(any((each.data_dir / "stages").iterdir()) for each in shared.brokers))


@pytest.mark.slow
def test_a_stage_expires_unless_its_publisher_is_there(make_cluster):
    cluster = make_cluster(broker={"stage_timeout": "2s"})
    mq, log = through(cluster), create_log(cluster)
    pub = mq.stager(OTHER)
    publish_rows(pub, [1])
    pub.flush(WAIT)
    forgotten = stage_rows(mq, [2])
    until(lambda: "discarded 1 stages" in decider_of(cluster).output())
    with pytest.raises(rbmq.LogError, match="stage_timeout"):
        mq.commit(0, forgotten)
    assert mq.commit(0, Staged(pub.stage, 1, "t.1"), writer=OTHER)
    expect_rows(mq, [1], log)


@pytest.mark.slow
def test_a_forgotten_stage_does_not_keep_what_was_committed_after_it(make_cluster):
    cluster = make_cluster(broker={"max_staged": "16MiB"})
    mq, log = through(cluster), create_log(cluster)
    forgotten = stage_rows(mq, [0], writer=OTHER)
    for batch in range(11):
        assert mq.commit(batch, mq.stage([bytes(1 << 20)] * 10, "t.0"))
    until(lambda: staged_bytes(cluster) < 64 << 20)
    with pytest.raises(rbmq.LogError, match=r"no longer staged.*raise max_staged"):
        mq.commit(0, forgotten, writer=OTHER)
    assert count_rows(mq, log) == 110


@pytest.fixture
def cluster(make_cluster):
    """Its brokers can be killed, and it has the log "t"."""
    cluster = make_cluster(buffer_size=SMALL_BUFFER)
    create_log(cluster)
    return cluster


def stop_midway(cluster, gateway=None, received=1):
    """Returns a commit of LARGE rows that is decided, and the subscriber that holds it up."""
    mq = through(cluster)
    stages = [stage_rows(mq, range(n, n + LARGE // 2)) for n in (0, LARGE // 2)]
    decider = decider_of(cluster)
    live = decider.subscriber("t.>")
    other = next(each for each in cluster.brokers if each is not decider)
    committing = background(through(cluster, gateway or other).commit, 0, *stages)
    for _ in range(received):
        live.receive(WAIT)
    assert until(lambda: count_rows(mq)) < LARGE
    return committing, live


@pytest.mark.slow
def test_a_stage_keeps_each_row_once_as_every_broker_dies_in_turn(cluster):
    with through(cluster).stager() as pub:
        for start, broker in zip(range(0, 900, 300), cluster.brokers, strict=True):
            cluster.await_in_sync()
            publish_rows(pub, range(start, start + 150))
            broker.kill()
            publish_rows(pub, range(start + 150, start + 300))
            pub.flush(WAIT)
            broker.start()
    assert pub.reconnects
    mq = through(cluster)
    assert count_rows(mq) == 0
    assert mq.commit(0, Staged(pub.stage, 900, "t.0"))
    expect_rows(mq, range(900))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_commit_outlives_each_broker_while_it_is_applied(cluster, seed):
    """Between them the three decide, pass the request on, and lead the shards."""
    committing, live = stop_midway(cluster, received=random.Random(seed).randrange(1, LARGE // 2))
    decider = decider_of(cluster)
    [decider, *(each for each in cluster.brokers if each is not decider)][seed].kill()
    live.close()
    assert committing.result(WAIT) is True
    expect_rows(mq := through(cluster), range(LARGE))
    assert mq.commit(0, stage_rows(mq, range(20)), run="second run") is False
    assert mq.commit(1, stage_rows(mq, [LARGE]), run="second run") is True
    expect_rows(mq, range(LARGE + 1))


@pytest.mark.slow
def test_a_decider_that_wakes_after_it_was_replaced_repeats_nothing(cluster):
    committing, live = stop_midway(cluster)
    (decider := decider_of(cluster)).send(signal.SIGSTOP)
    others = [each for each in cluster.brokers if each is not decider]
    until(lambda: others[0].admin().cluster()["shards"][-1]["leader"] not in (None, decider.id))
    background(live.close)
    assert committing.result(WAIT) is True
    decider.send(signal.SIGCONT)
    cluster.await_in_sync()
    assert through(cluster, decider).commit(1, stage_rows(through(cluster, decider), [LARGE]))
    expect_rows(through(cluster), range(LARGE + 1))


@pytest.mark.slow
def test_a_decided_batch_is_finished_unasked_after_all_brokers_die(cluster):
    mq = through(cluster)
    stage = stage_rows(mq, range(LARGE))
    live = decider_of(cluster).subscriber("t.>")
    abandon_midway(mq, stage)
    for broker in cluster.brokers:
        broker.kill()
    live.close()
    for broker in cluster.brokers:
        broker.start()
    cluster.await_in_sync()
    until(lambda: count_rows(mq) >= LARGE)
    assert mq.commit(0, stage_rows(mq, range(20)), run="second run") is False
    expect_rows(mq, range(LARGE))


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["held write", "held sync of databases"])
def test_nothing_of_a_batch_shows_before_its_decision_is_safe(make_cluster, tmp_path, mishap):
    cluster, shim, disks = make_cluster(0), build_shim(tmp_path), {}
    for number in range(3):
        cluster.brokers.append(broker := cluster.make())
        disks[broker] = Disk(shim, tmp_path / f"mishaps-{number}")
        broker.env |= disks[broker].environment
        broker.start()
    mq, _ = through(cluster), create_log(cluster)
    stage = stage_rows(mq, range(600))
    with disks[decider := decider_of(cluster)].suffering(mishap) as struck:
        committing = background(mq.commit, 0, stage)
        struck()
        assert count_rows(mq) == 0
        decider.kill()
    assert committing.result(WAIT) is True
    expect_rows(mq, range(600))


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_a_writers_last_batch_comes_into_the_cluster_with_its_log(
    make_cluster, listen, make_config, own, shards
):
    cluster = make_cluster(0)
    first = cluster.make()
    config = config_with_logs(make_config, first.data_dir, {"t": {"shards": shards}})
    lone = Logged(listen, config, own, first.data_dir)
    lone.commit(3, stage_rows(lone, range(20)))
    stage_rows(lone, range(20, 40))
    lone.broker.close()
    cluster.brokers.append(first.start())
    mq = through(cluster.start(2), cluster.brokers[1])
    until(lambda: not any((first.data_dir / "stages").iterdir()))
    assert mq.commit(3, stage_rows(mq, range(20)), run="second run") is False
    with pytest.raises(rbmq.LogError, match="batch 2 is older than batch 3"):
        mq.commit(2, stage_rows(mq, range(20)), run="second run")
    assert mq.commit(4, stage_rows(mq, range(20, 40)), run="second run") is True
    expect_rows(mq, range(40))
