"""A leader stops, and another copy takes its place."""

import signal
import threading

import pytest

from tests.support.brokers import numbered
from tests.support.replicas import SIZE, append, await_stored, create, number_of, read
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.tcp_only


class Traffic:
    """A publisher that never rests, and a consumer that commits what it reads."""

    def __init__(self, clients):
        self.received = []
        self._stop = threading.Event()
        self._publishing = background(self._publish, clients.publisher())
        self._reader = clients.subscriber(">", log="t", start="earliest", consumer="c")
        self._reading = background(self._read)

    def await_more(self):
        count = len(self.received) + 200
        until(lambda: len(self.received) > count or self._reading.done())

    def finish(self):
        """Returns how many messages there were, once it has checked that each came once."""
        self._stop.set()
        count = self._publishing.result(WAIT)
        until(lambda: len(self.received) >= count or self._reading.done())
        assert not self._reading.done(), self._reading.exception()
        assert self.received == list(range(count))
        return count

    def _publish(self, pub):
        count = 0
        while not self._stop.wait(0.002 * (count % 10 == 0)):
            pub.publish("t", numbered(count, SIZE))
            count += 1
        pub.flush(WAIT)
        return count

    def _read(self):
        while True:
            messages = self._reader.receive_many()
            self._reader.commit(messages[-1])
            self.received += (number_of(each.data) for each in messages)


def test_a_rolling_restart_loses_and_repeats_nothing(make_cluster):
    cluster = make_cluster(in_process=True)
    create(cluster)
    traffic = Traffic(cluster)
    for broker in cluster.brokers:
        traffic.await_more()
        broker.stop()
        traffic.await_more()
        broker.start()
        cluster.await_in_sync()
    count = traffic.finish()
    assert [read(each) for each in cluster.brokers] == [list(range(count))] * 3


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_clients_of_the_leader_alone_go_on_when_it_ends(make_cluster, number):
    cluster = make_cluster(peer_timeout=3)
    leader, *followers = create(cluster)
    traffic = Traffic(leader)
    traffic.await_more()
    leader.send(number)
    traffic.await_more()
    count = traffic.finish()
    assert [read(each) for each in followers] == [list(range(count))] * 2
    leader.kill()
    leader.start()
    cluster.await_in_sync()
    assert read(leader) == list(range(count))


@pytest.mark.slow
def test_the_first_copy_leads_again_once_it_is_back(make_cluster):
    cluster = make_cluster(in_process=True, cluster={"lease": 2})
    leader, *_ = create(cluster)
    leader.stop()
    append(cluster, [0])
    leader.start()
    until(lambda: cluster.leader_of("t") is leader)
    append(cluster, [1])
    await_stored(cluster.brokers, [0, 1])


def test_a_whole_cluster_stops_and_starts_with_all_that_it_had(make_cluster):
    cluster = make_cluster(in_process=True)
    create(cluster)
    append(cluster, range(10))
    with cluster.subscriber(">", log="t", start="earliest", consumer="c") as reader:
        reader.commit(4)
    for broker in cluster.brokers:
        broker.stop()
    for broker in cluster.brokers:
        broker.start()
    append(cluster, [10])
    assert read(cluster, consumer="c") == list(range(5, 11))
