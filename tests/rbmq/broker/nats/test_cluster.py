"""NATS clients of a cluster's brokers."""

import asyncio
import contextlib

import nats.js.errors
import pytest

from tests.support.brokers import numbered
from tests.support.logs import LogClients
from tests.support.nats import Msg, header_text, pub
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.tcp_only

INBOX = "_INBOX.0123456789abcdefghijkl"


def test_messages_groups_and_requests_cross_between_brokers(make_ports):
    _, (near, far) = make_ports(2, in_process=True)
    listener, asker = far.talker("t", "jobs g", "ask"), near.talker(f"{INBOX}.*")
    asker.send(pub("t", b"1", headers=header_text("A:b")), pub("jobs", b"2"))
    assert sorted(listener.read() for _ in range(2)) == [
        Msg("jobs", "2", b"2"),
        Msg("t", "1", b"1", headers=header_text("A:b")),
    ]
    asker.send(pub("ask", b"?", f"{INBOX}.1"))
    listener.send(pub(listener.read().reply, b"!"))
    assert asker.read() == Msg(f"{INBOX}.1", "1", b"!")

    asked = background(near.broker.publisher().request, "ask", b"?", timeout=WAIT)
    listener.send(pub(listener.read().reply, b"to ours"))
    assert asked.result(WAIT).data == b"to ours"

    service = far.broker.subscriber("ours")
    asker.send(pub("ours", b"?", f"{INBOX}.2"), pub("nobody", b"?", f"{INBOX}.3"))
    assert asker.read() == Msg(f"{INBOX}.3", "1", headers=header_text(status="503"))
    service.receive(timeout=WAIT).reply(b"from ours")
    assert asker.read() == Msg(f"{INBOX}.2", "1", b"from ours")


def test_clients_learn_the_other_addresses_and_get_notice_of_a_stop(make_ports):
    _, (first, second) = make_ports(2, in_process=True)
    both = sorted([first.nats_address, second.nats_address])
    until(lambda: first.stranger().info["connect_urls"] == both)
    talker = first.talker("t")
    stopped = background(first.broker.stop)
    notice = talker.read()
    assert (notice["ldm"], notice["connect_urls"]) == (True, [second.nats_address])
    talker.close()
    stopped.result(WAIT)


@pytest.mark.slow
def test_a_slow_subscriber_on_another_broker_loses_nothing(make_ports):
    _, (near, far) = make_ports(2)
    listener, count = far.talker("t"), 2000
    sent = background(near.talker().sync, *(pub("t", numbered(n, 32_000)) for n in range(count)))
    until(lambda: any(each["held_by"] for each in near.broker.admin().stats()["publishers"]))
    assert all(listener.read().payload == numbered(n, 32_000) for n in range(count))
    sent.result(WAIT)


@pytest.mark.slow
@pytest.mark.asyncio
@pytest.mark.parametrize("at_leader", [True, False])
async def test_a_queue_loses_and_doubles_no_message_when_its_leader_is_killed(
    make_ports, dial, own, at_leader
):
    cluster, ports = await asyncio.to_thread(make_ports, 3)
    await (await dial(ports[0])).jetstream(timeout=WAIT).add_stream(name="t", num_replicas=3)
    leader = cluster.broker(cluster.shards("t")[0]["leader"])
    port = next(each for each in ports if (each.broker is leader) == at_leader)
    nc = await dial(port, allow_reconnect=True, reconnect_time_wait=0.1, max_reconnect_attempts=-1)
    js, done = nc.jetstream(timeout=WAIT), set()
    consumer = await js.pull_subscribe("t", durable="g")

    async def publish():
        for number in range(300):
            if number == 150:
                leader.kill()
            while True:
                with contextlib.suppress(TimeoutError, nats.js.errors.NoStreamResponseError):
                    await js.publish("t", b"%d" % number, 1, headers={"Nats-Msg-Id": str(number)})
                    break

    async def work():
        while len(done) < 300:
            with contextlib.suppress(TimeoutError, nats.js.errors.ServiceUnavailableError):
                for job in await consumer.fetch(10, 0.5):
                    done.add(job.data)
                    await job.ack()

    await asyncio.wait_for(asyncio.gather(publish(), work()), 3 * WAIT)
    survivor = next(each for each in cluster.brokers if each is not leader)
    stored = LogClients(survivor.address, cluster.config, own).payloads()
    assert stored == [b"%d" % number for number in range(300)]
