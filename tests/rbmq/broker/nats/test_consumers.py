"""Work queues through JetStream's API: durable pull consumers."""

import json
from datetime import UTC, datetime

import pytest
from nats.js.api import ConsumerConfig
from nats.js.errors import NotFoundError

from tests.support.jobs import await_group
from tests.support.nats import pub
from tests.support.waiting import BRIEF, WAIT, until

API = "$JS.API.CONSUMER"
SECOND = 10**9


class Puller:
    """Speaks for the consumer "g" of the stream "t"."""

    def __init__(self, mq):
        self.talker = mq.talker("inbox")

    def define(self, **config):
        config = {"durable_name": "g", "ack_policy": "explicit"} | config
        return self.talker.ask(f"{API}.DURABLE.CREATE.t.g", {"config": config})

    def info(self):
        return self.talker.ask(f"{API}.INFO.t.g")

    def pull(self, **terms):
        self.talker.send(pub(f"{API}.MSG.NEXT.t.g", json.dumps(terms).encode(), "inbox"))
        return self

    def take(self, count=1):
        self.pull(batch=count)
        return [self.talker.read() for _ in range(count)]

    def status(self):
        return self.talker.read().headers.decode().split("\r\n")[0].removeprefix("NATS/1.0 ")

    def answer(self, job, word=b"+ACK"):
        """And waits until that is stored."""
        assert self.talker.send(pub(job.reply, word, "inbox")).read().payload == b""

    def is_dry(self):
        return self.pull(no_wait=True).status() == "404 No Messages"


def attempt_of(job):
    return int(job.reply.split(".")[4])


def queue(mq, *payloads, topic="t"):
    with mq.publisher() as publisher:
        publisher.publish_many(topic, payloads)


@pytest.fixture
def mq(start):
    return start({"logs.t.topics": ["t", "t.>"]})


@pytest.fixture
def puller(mq):
    return Puller(mq)


@pytest.mark.every_transport
@pytest.mark.asyncio
async def test_nats_py_fetches_and_answers(mq, nc):
    js = nc.jetstream(timeout=WAIT)
    queue(mq, b"done", b"again", b"never", b"slow")
    consumer = await js.pull_subscribe("t", durable="g", config=ConsumerConfig(max_deliver=3))
    done, again, never, slow = await consumer.fetch(4, WAIT)
    assert [m.metadata.sequence.stream for m in (done, again, never, slow)] == [1, 2, 3, 4]
    assert (done.metadata.num_pending, slow.metadata.num_pending) == (3, 0)
    await done.ack()
    await again.nak()
    await never.term()
    await slow.in_progress()
    (second,) = await consumer.fetch(1, WAIT)
    assert (second.data, second.metadata.num_delivered) == (b"again", 2)
    await second.ack()
    await slow.ack_sync(WAIT)
    with pytest.raises(TimeoutError):
        await consumer.fetch(2, 2 * BRIEF)
    info = await consumer.consumer_info()
    assert (info.num_pending, info.num_ack_pending, info.ack_floor.stream_seq) == (0, 0, 4)
    assert [job.data for job in mq.dead_jobs()] == [b"never"]
    assert [each.name for each in await js.consumers_info("t")] == ["g"]
    assert await js.delete_consumer("t", "g")
    with pytest.raises(NotFoundError):
        await js.consumer_info("t", "g")


@pytest.mark.parametrize("first", ["nats", "ours"])
def test_a_consumer_is_a_group_of_workers(mq, puller, first):
    queue(mq, b"0", b"1")
    if first == "nats":
        puller.define()
    with mq.worker() as worker:
        worker.receive(timeout=WAIT).ack()
    assert "error" not in puller.define()
    (job,) = puller.take()
    assert (job.subject, job.payload) == ("t", b"1")
    puller.answer(job)
    await_group(mq, waiting=0, in_hand=0)


def test_the_floor_stays_below_the_first_unfinished_job(mq, puller):
    puller.define()
    queue(mq, b"0", b"1", b"2")
    first, second, third = puller.take(3)
    for job, floor in (first, 1), (third, 1), (second, 3):
        puller.answer(job)
        assert puller.info()["ack_floor"] == {"consumer_seq": floor, "stream_seq": floor}


def test_a_pull_waits_for_jobs_and_takes_no_more_than_its_batch(mq, puller):
    puller.define()
    assert puller.pull(batch=2).talker.sync() == []
    queue(mq, b"0", b"1", b"2")
    assert [puller.talker.read().payload for _ in range(2)] == [b"0", b"1"]
    job = mq.worker().receive(timeout=WAIT)
    assert (job.data, job.attempt) == (b"2", 1)


@pytest.mark.parametrize("batch", [0, -3])
def test_a_batch_below_one_is_one(mq, puller, batch):
    puller.define()
    queue(mq, b"0", b"1")
    assert puller.pull(batch=batch).talker.read().payload == b"0"
    assert mq.worker().receive(timeout=WAIT).data == b"1"


def test_each_way_in_which_a_pull_ends(mq, puller):
    puller.define()
    assert puller.is_dry()
    assert puller.pull(expires=SECOND // 50).status() == "408 Request Timeout"
    queue(mq, b"0", bytes(1000))
    assert puller.pull(batch=5, max_bytes=500).talker.read().payload == b"0"
    assert puller.status() == "409 Message Size Exceeds MaxBytes"
    assert attempt_of(puller.pull(batch=5, no_wait=True).talker.read()) == 1
    assert puller.status() == "408 Request Timeout"
    assert puller.pull(priority=1).status().startswith("400 Bad Request")
    assert puller.pull(idle_heartbeat=SECOND // 50).status() == "100 Idle Heartbeat"
    mq.admin().delete_group("t", "g")
    while (status := puller.status()) == "100 Idle Heartbeat":
        pass
    assert status == "409 Consumer Deleted"


def test_a_pull_from_a_consumer_that_does_not_exist_is_answered(puller):
    assert puller.pull().status().startswith("503")


def test_a_job_comes_again_after_ack_wait_until_max_deliver(mq, puller):
    puller.define(ack_wait=SECOND // 20, max_deliver=3)
    queue(mq, b"x")
    assert list(map(attempt_of, puller.take(3))) == [1, 2, 3]
    assert [job.data for job in until(mq.dead_jobs)] == [b"x"]


def test_in_progress_keeps_a_job_past_ack_wait(mq, puller):
    puller.define(ack_wait=round(10 * BRIEF * SECOND))
    queue(mq, b"x")
    (job,) = puller.take()
    for _ in range(15):
        puller.talker.send(pub(job.reply, b"+WPI"))
        assert puller.pull(expires=round(BRIEF * SECOND)).status() == "408 Request Timeout"
    assert attempt_of(*puller.take()) == 2


def test_a_nak_may_ask_for_a_delay(mq, puller):
    puller.define()
    queue(mq, b"later", b"soon")
    later, soon = puller.take(2)
    puller.answer(later, b'-NAK {"delay": %d}' % (3600 * SECOND))
    puller.answer(soon, b'-NAK {"delay": 1000000}')
    assert puller.take()[0].payload == b"soon"
    assert puller.is_dry()


def test_max_ack_pending_bounds_the_unanswered_jobs(mq, puller):
    puller.define(max_ack_pending=2)
    queue(mq, b"0", b"1", b"2")
    first, _ = puller.take(2)
    assert puller.pull(expires=round(BRIEF * SECOND)).status() == "408 Request Timeout"
    puller.answer(first)
    assert puller.take()[0].payload == b"2"


def test_any_connection_may_answer(mq, puller):
    puller.define()
    queue(mq, b"x")
    Puller(mq).answer(*puller.take())
    await_group(mq, waiting=0, in_hand=0)


def test_the_jobs_of_a_client_that_has_gone_go_to_another(start):
    mq = start({"logs.t.topics": ["t"], "resume_within": BRIEF})
    gone = Puller(mq)
    gone.define()
    queue(mq, b"x")
    gone.take()
    gone.talker.close()
    assert attempt_of(*Puller(mq).take()) == 2


def test_a_consumer_and_its_answers_outlast_a_restart(start):
    mq = start({"logs.t.topics": ["t"], "resume_within": BRIEF})
    puller = Puller(mq)
    config = puller.define(ack_wait=77 * SECOND, description="kept")["config"]
    queue(mq, b"0", b"1")
    puller.answer(puller.take(2)[0])
    puller.talker.close()
    mq.restart()
    puller = Puller(mq)
    assert puller.info()["config"] == config
    assert puller.take()[0].payload == b"1"


def test_an_answer_counts_though_a_crash_has_lost_the_attempt(mq, puller):
    puller.define()
    queue(mq, b"0", b"1")
    first = puller.take()[0]
    puller.answer(first, b"-NAK")
    puller.answer(first._replace(reply=first.reply.replace(".t.g.1.", ".t.g.2.")))
    assert puller.take()[0].payload == b"1"


def test_an_answer_for_a_deleted_stream_does_nothing_to_its_successor(start):
    mq = start()
    jobs = []
    for payload in b"old", b"new":
        mq.admin().create_log("t", ["t"])
        (puller := Puller(mq)).define()
        queue(mq, payload)
        jobs += puller.take()
        if payload == b"old":
            mq.admin().delete_log("t")
    puller.talker.send(pub(jobs[0].reply, b"+ACK"), pub(jobs[1].reply, b"-NAK"))
    assert puller.take()[0].payload == b"new"


@pytest.mark.slow
def test_a_client_that_pulls_and_never_reads_keeps_no_job(mq, puller):
    puller.define(ack_wait=SECOND // 5)
    queue(mq, *[bytes(100_000)] * 120)
    Puller(mq).pull(batch=1000)
    until(lambda: mq.group()["in_hand"])
    puller.pull(batch=10_000)
    done = set()
    while len(done) < 120:
        job = puller.talker.read()
        done.add(job.reply.split(".")[5])
        puller.talker.send(pub(job.reply, b"+ACK"))


def test_a_job_may_be_larger_than_any_buffer(mq, puller):
    puller.define()
    queue(mq, payload := bytes(range(256)) * 12_000, b"next")
    assert [job.payload for job in puller.take(2)] == [payload, b"next"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"filter_subject": "t.b"}, b"13"),
        ({"filter_subjects": ["t.a", "t.c"]}, b"02"),
        ({"deliver_policy": "new"}, b"3"),
        ({"deliver_policy": "by_start_sequence", "opt_start_seq": 3}, b"23"),
        ({"deliver_policy": "by_start_time", "opt_start_time": "2001-01-01T00:00:00Z"}, b"0123"),
        ({"deliver_policy": "by_start_time"}, b"3"),
    ],
)
def test_filters_and_starts(mq, puller, config, expected):
    for number, topic in enumerate("abc"):
        queue(mq, b"%d" % number, topic=f"t.{topic}")
    if config.get("deliver_policy") == "by_start_time":
        config = {"opt_start_time": datetime.now(UTC).isoformat()} | config
    assert "error" not in puller.define(**config)
    queue(mq, b"3", topic="t.b")
    assert b"".join(job.payload for job in puller.take(len(expected))) == expected
    assert puller.is_dry()


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"deliver_subject": "push"}, "push consumers"),
        ({"durable_name": None}, "ephemeral"),
        ({"ack_policy": "none"}, "ack_policy"),
        ({"ack_policy": "all"}, "ack_policy"),
        ({"deliver_policy": "last"}, "deliver_policy"),
        ({"replay_policy": "original"}, "replay_policy"),
        ({"backoff": [SECOND]}, "backoff"),
        ({"headers_only": True}, "headers_only"),
        ({"inactive_threshold": SECOND}, "inactive_threshold"),
        ({"max_batch": 5}, "max_batch"),
        ({"opt_start_seq": 5}, "opt_start_seq"),
        ({"filter_subject": "elsewhere"}, "elsewhere"),
    ],
)
def test_a_setting_that_would_not_be_kept_to_is_refused_by_name(mq, puller, config, said):
    assert said in puller.define(**config)["error"]["description"]
    assert mq.entry()["groups"] == []


def test_a_consumer_may_change_its_limits_but_not_its_jobs(puller):
    puller.define(filter_subject="t.a")
    assert puller.define(filter_subject="t.a", max_deliver=2)["config"]["max_deliver"] == 2
    assert "filter" in puller.define(filter_subject="t.b")["error"]["description"]
