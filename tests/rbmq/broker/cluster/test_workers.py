"""A worker is served by the leader of its log, through whichever broker it connects to."""

import signal

import pytest

import rbmq
from tests.support.brokers import SMALL_BUFFER
from tests.support.jobs import await_group, expect_no_job, finish, queue_jobs, take
from tests.support.logs import LogClients
from tests.support.outages import await_reconnect
from tests.support.owner import Owner
from tests.support.proxy import Gateway
from tests.support.raw_client import BID, ask, say_hello
from tests.support.raw_peer import Kind, RawPeer, frame
from tests.support.vantages import ROLES, Vantages, away_from_the_leader, everywhere
from tests.support.waiting import WAIT

slow = pytest.mark.slow
# The broker keeps the jobs of a worker that has not said goodbye for longer than any test waits.
SETTINGS = {"buffer_size": SMALL_BUFFER, "broker": {"resume_within": 10 * WAIT}}


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with Owner() as own:
        yield start_cluster(own, in_process=True, **SETTINGS)


@pytest.fixture
def mq(cluster, own):
    return Vantages(cluster, own)


def raw_worker(mq, own, role):
    """It has been dealt one job."""
    peer = own(RawPeer.dial(mq.at(role).address))
    peer.greet()
    assert say_hello(peer, "subscriber", log="t", identity="raw")["op"] == "ok"
    assert ask(peer, op="subscribe", pattern=">")["op"] == "ok"
    assert ask(peer, op="join", group="g")["op"] == "ok"
    assert ask(peer, op="ready")["op"] == "ok"
    queue_jobs(mq, [0])
    peer.expect(Kind.DATA)
    return peer


@pytest.mark.every_transport
def test_the_workers_of_all_brokers_share_one_queue(mq):
    workers = [mq.at(role).worker(name=role) for role in ROLES]
    queue_jobs(mq, range(3))
    assert sorted(finish(each, 1)[0] for each in workers) == [0, 1, 2]
    assert [mq.serving(role) for role in ROLES] == 3 * [["leader"]]
    for each in workers[::2]:
        each.close()
    queue_jobs(mq, range(3, 500), size=1000)
    assert finish(workers[1], 497) == list(range(3, 500))
    await_group(mq, done=500, waiting=0, in_hand=0, retries=0, workers=1)


@away_from_the_leader
def test_a_flush_comes_after_the_answers_before_it(mq, role):
    worker = mq.at(role).worker()
    queue_jobs(mq, range(10))
    for count in range(1, 11):
        finish(worker, 1)
        assert mq.group()["done"] == count


@away_from_the_leader
def test_a_filter_a_retry_and_a_rejection_reach_the_leader(mq, role):
    # Too long for one request.
    where = f"n IN (1, 2, {', '.join(map(str, range(1000, 2000)))})"
    worker = mq.at(role).worker("t.a", "t.b", where=where)
    mq.worker("t.a", "t.b", where=where).close()  # It is refused unless the two are the same.
    with mq.publisher() as pub:
        pub.publish_batch([(topic, b"", {"n": n}) for n, topic in enumerate(["t.a", "t.b", "t"])])
    worker.receive(WAIT).retry()
    job = worker.receive(WAIT)
    assert (job.offset, job.attempt) == (1, 2)
    job.reject("no good")
    worker.flush(WAIT)
    assert [(each.offset, each.reason) for each in mq.dead_jobs()] == [(1, "no good")]
    expect_no_job(worker)


@pytest.mark.tcp_only
@away_from_the_leader
def test_a_goodbye_frees_the_jobs_of_a_relayed_worker_at_once(mq, own, role):
    raw_worker(mq, own, role).send(frame(Kind.BYE))
    assert finish(mq.worker(), 1) == [0]


@pytest.mark.tcp_only
@away_from_the_leader
def test_a_relayed_worker_that_is_cut_off_keeps_its_jobs(mq, own, role):
    gateway = own(Gateway(mq.at(role).address))
    worker = LogClients(gateway.address, mq.config, own).worker()
    queue_jobs(mq, [0])
    job = worker.receive(WAIT)
    other = mq.worker()
    gateway.go_down()
    await_reconnect(worker)  # to a broker that it has learned of
    await_group(mq, workers=2, in_hand=1)
    expect_no_job(other)
    job.ack()
    worker.flush(WAIT)
    await_group(mq, done=1, retries=0)


@slow
@pytest.mark.tcp_only
@away_from_the_leader
def test_a_malformed_answer_ends_only_that_workers_connection(mq, own, role):
    peer = raw_worker(mq, own, role)
    other = mq.at(role).worker()
    peer.send(frame(Kind.WANT, BID, body=bytes(9)))
    assert "is cut short" in peer.expect_rejection()
    queue_jobs(mq, [1])
    assert (finish(other, 1), other.reconnects) == ([1], 0)


@slow
@everywhere
def test_a_worker_learns_that_its_group_is_deleted(mq, role):
    worker = mq.at(role).worker()
    mq.admin().delete_group("t", "g")
    with pytest.raises(rbmq.LogError, match="has been deleted"):
        worker.receive(WAIT)


@slow
def test_a_worker_takes_jobs_from_the_leaders_of_all_shards(mq):
    mq.admin().create_log("s", ["s.>"], shards=4, copies=2)
    worker = mq.at("follower").worker(log="s")
    queue_jobs(mq, range(100), lambda number: f"s.{number}")
    assert sorted(finish(worker, 100)) == list(range(100))


@slow
@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=str)
def test_a_queue_keeps_its_place_when_the_leader_fails(make_cluster, own, failure):
    cluster = make_cluster(4, peer_timeout=10 * WAIT, **SETTINGS)
    mq = Vantages(cluster, own, copies=3)
    queue_jobs(mq, range(100))
    workers = {role: mq.at(role).worker(group=role) for role in ROLES[1:]}
    assert [finish(each, 40) for each in workers.values()] == 2 * [list(range(40))]
    held = {role: take(worker, 5) for role, worker in workers.items()}
    mq.brokers["leader"].send(failure)
    for role, worker in workers.items():
        await_reconnect(worker)
        for job in held[role]:
            job.ack()
        assert sorted(finish(worker, 55)) == list(range(45, 100))
        expect_no_job(worker)
        await_group(mq.at(role), role, waiting=0, in_hand=0, dead=0)


@slow
@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_worker_keeps_its_jobs_when_the_broker_that_relays_it_goes(make_cluster, own, how):
    mq = Vantages(make_cluster(**SETTINGS), own)
    worker = mq.at("outsider").worker()
    queue_jobs(mq, [0])
    job, other = worker.receive(WAIT), mq.worker()
    getattr(mq.brokers["outsider"], how)()
    await_reconnect(worker)
    expect_no_job(other)
    job.ack()
    worker.flush(WAIT)
    await_group(mq, done=1, retries=0)
