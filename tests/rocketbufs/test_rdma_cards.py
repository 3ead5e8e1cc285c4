"""What cards and kernels do that Soft-RoCE does not. A shim around the verbs acts it out."""

import os

import pytest

import rbmq
import rocketbufs as rb
from rocketnet._core import import_verbs
from tests.support.brokers import Clients
from tests.support.children import pause, say
from tests.support.links import BID, Net, chunk, take
from tests.support.monitoring import get
from tests.support.verbs import INLINE, IWARP, UNSPECIFIED, Spy, build_spy
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.rdma_only


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    return build_spy(tmp_path_factory.mktemp("spy"))


def refusal_of(call, *args):
    try:
        call(*args)
    except rb.TransportUnavailable as error:
        return str(error)


def test_a_device_without_the_verbs_that_are_needed_is_named(net, spawn, listen, spy):
    def try_all(library, listen, address):
        spy, verbs = Spy(library), import_verbs()
        list_devices = verbs.list_devices
        for kind in (IWARP, UNSPECIFIED):
            spy.set_transport(kind)
            # First as the only device, and then as the one with the address among others.
            for listing in (list_devices, lambda: list_devices() | {"another": None}):
                verbs.list_devices = listing
                say([refusal_of(rb.Listener, listen), refusal_of(rb.Connection, address)])

    child = spawn(try_all, spy, listen, net.listener().address)
    for lack in ("iWARP device, which has no sends with an immediate", "no reliable connections"):
        for refusal in child.hear() + child.hear():
            assert lack in refusal
            assert 'transport = "tcp"' in refusal


def test_data_passes_a_device_that_grants_less_inline_or_ignores_the_flag(spawn, listen, spy):
    def send(library, listen):
        spy = Spy(library)
        spy["most_inline"], spy["ignores_inline"] = 32, True
        link = Net(listen).link()
        with spy.watch() as requests:
            for size in (1, 32, 33, 512, 513, 5000):
                link.out.write(BID, chunk(size, size))
                assert take(link.rin) == (BID, chunk(size, size))
        say(max(request.size for request in requests if request.flags & INLINE))

    assert spawn(send, spy, listen).hear() == 32


def test_the_devices_retries_last_for_peer_timeout(spawn, listen, spy):
    def connect(library, listen):
        spy = Spy(library)
        for seconds in (10, 25, 60, 3600):
            Net(listen).pair(rb.Config(transport="rdma", peer_timeout=seconds))
            say(4.096e-6 * 2 ** spy["ack_timeout"])

    child = spawn(connect, spy, listen)
    for seconds in (10, 25, 60):
        assert seconds <= 7 * child.hear() < 2 * seconds
    assert child.hear() < 10, "one lost packet would stop the connection for this long"


@pytest.mark.forks
@pytest.mark.parametrize("old", [True, False])
def test_an_old_kernel_has_forks_guarded_and_a_child_keeps_its_views(spawn, listen, spy, old):
    def fork(library, listen, old):
        spy = Spy(library)
        spy["kernel_is_old"] = old
        link = Net(listen).link()
        claimed = link.out.get_output_segment(BID, 5000)
        (sent := claimed[:])[:] = chunk(1, 5000)
        link.out.deliver(claimed)
        arrived = link.rin.receive(WAIT)[1][:]
        if not (pid := os.fork()):
            os._exit(not bytes(sent) == bytes(arrived) == chunk(1, 5000))
        say((spy["fork_inits"], os.waitpid(pid, 0)[1]))
        link.out.write(BID, chunk(2))
        say(take(link.rin))

    child = spawn(fork, spy, listen, old)
    assert child.hear() == (old, 0)
    assert child.hear() == (BID, chunk(2))


def test_accept_says_that_the_device_is_gone(net, spawn, listen, spy):
    def serve(library, listen):
        spy = Spy(library)
        with rb.Listener(listen) as listener:
            spy["device_is_gone"] = True
            say(listener.address)
            say(refusal_of(listener.accept))

    child = spawn(serve, spy, listen)
    with pytest.raises(rb.ConnectionLost):
        net.connect(child.hear())
    assert "takes no connections: its RDMA device has gone" in child.hear()


def test_a_broker_is_unhealthy_while_its_device_is_gone_and_serves_when_it_is_back(
    net, spawn, listen, spy, config, make_config, own
):
    def serve(library, listen):
        spy = Spy(library)
        with rbmq.Broker(listen) as broker:
            spy["device_is_gone"] = True
            say((broker.address, broker.metrics_address))
            pause()
            spy["device_is_gone"] = False
            pause()

    def health():
        return get(metrics, "/healthz")

    child = spawn(serve, spy, listen, config=make_config(broker={"metrics": "127.0.0.1:0"}))
    address, metrics = child.hear()
    with pytest.raises(rb.ConnectionLost):
        net.connect(address)
    until(lambda: "device has gone" in health()[1])
    assert health()[0] == 503
    child.resume()
    until(lambda: health() == (200, "ok\n"))
    assert Clients(address, config, own).still_serves()
    child.resume()
    assert child.wait() == 0
    assert child.stderr.count("takes no connections") == 1
    assert child.stderr.count("takes connections again") == 1
