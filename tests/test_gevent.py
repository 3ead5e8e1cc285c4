"""Under gevent, every wait keeps its timeout and lets the other greenlets run.

Each program patches after its imports, which is the harder order. docs/asyncio.md has the other.
"""

import os
import signal
import socket
import time
import warnings

import gevent
import pytest
from gevent import monkey

import rbmq
import rocketbufs
from tests.support.children import say
from tests.support.waiting import BRIEF, WAIT, until


def patch():
    with warnings.catch_warnings(action="ignore", category=monkey.MonkeyPatchWarning):
        monkey.patch_all()


def waiting(call, *args):
    """A greenlet that is in the call, and has let this one run."""
    greenlet = gevent.spawn(call, *args)
    gevent.sleep(0.01)
    assert not greenlet.dead, greenlet.get()
    return greenlet


def times_out(call, *args):
    other = gevent.spawn(int)
    try:
        call(*args, timeout=BRIEF)
    except TimeoutError:
        return other.dead
    return False


def use_clients(listen, folder):
    patch()
    config = rbmq.Config.load(os.environ["ROCKETBUFS_CONFIG"]).replace(
        buffer_size="64KiB", broker={"data_dir": folder, "metrics": "127.0.0.1:0"}
    )
    broker = rbmq.Broker(listen, config=config)
    address = broker.address
    pub = rbmq.Publisher(address, config=config, timeout=WAIT)
    sub = rbmq.Subscriber(address, "t", config=config)
    assert times_out(sub.receive)

    service = waiting(lambda: [sub.receive().reply(b"%d" % n) for n in range(50)])
    asking = [gevent.spawn(pub.request, "t", b"") for _ in range(50)]
    assert sorted(int(each.get().data) for each in asking) == list(range(50))
    service.get()

    sending = waiting(pub.publish_many, "t", [bytes(1000)] * 3000)
    # A flush is for what was published before it, and at first that fits in the subscriber.
    until(lambda: (broker.stats()["publishers"][0]["held_for"] or 0) > BRIEF)
    assert times_out(pub.flush)
    assert [len(sub.receive().data) for _ in range(3000)] == [1000] * 3000
    sending.get()

    with gevent.Timeout(0.01, False):
        sub.receive()
    waiting(sub.receive).kill()

    with socket.create_connection(broker.metrics_address.split(":")) as monitor:
        monitor.sendall(b"GET /healthz HTTP/1.1\r\nHost: broker\r\n\r\n")
        assert monitor.recv(12) == b"HTTP/1.1 200"
    with rbmq.Admin(address, config=config) as admin:
        admin.create_log("kept", ["kept"])
    pub.publish("kept", b"stored")
    pub.flush()
    broker.close()
    late = waiting(lambda: rbmq.Subscriber(address, "kept", log="kept", start=0, consumer="c"))
    with rbmq.Broker(address, config=config) as broker, late.get() as reader:
        message = reader.receive()
        reader.commit(message)
        sub.subscribe("u")
        pub.publish("u", message.data)
        say(sub.receive().data)
        assert broker.stats()["connections"] == 3
        ending = waiting(list, sub)
        sub.close()
        pub.close()
        assert ending.get() == []
    assert gevent.wait(timeout=WAIT), "something is left running"


def test_clients_and_their_broker_share_a_process(spawn, listen, tmp_path):
    child = spawn(use_clients, listen, str(tmp_path / "data"))
    assert child.hear() == b"stored"
    assert child.wait() == 0


def use_buffers(listen):
    patch()
    listener = rocketbufs.Listener(listen)
    assert times_out(listener.accept)
    accepting = waiting(listener.accept)
    rin, rout = rocketbufs.RIn(rocketbufs.Connection(listener.address)), rocketbufs.ROut()
    rout.create_buffer(1, 4096)
    assert times_out(rout.wait_for_subscribers, 1)
    subscribing = waiting(rin.subscribe, 1, 4096)
    rout.add_conn(accepting.get())
    rout.wait_for_subscribers(1)
    subscribing.get()
    assert times_out(rin.receive)

    sending = waiting(lambda: [rout.write(1, bytes([n]) * 4096) for n in range(100)])
    assert times_out(rout.flush)
    for n in range(100):
        assert bytes(rin.receive()[1]) == bytes([n]) * 4096
        rin.data_consumed(1, 4096)
    sending.get()

    claimed = rout.get_output_segment(1, 1)
    claiming = waiting(rout.get_output_segment, 1, 1)
    del claimed
    rout.deliver(claiming.get())
    assert len(rin.receive()[1]) == 1

    rin.set_data_arrived_cb(lambda _bid, segment: say(bytes(segment)))
    rout.write(1, b"called back")
    gevent.sleep(WAIT)


@pytest.mark.every_transport
def test_buffers_take_turns_in_one_thread(spawn, listen):
    assert spawn(use_buffers, listen).hear() == b"called back"


def fork_while_waiting(address):
    patch()
    sub = rbmq.Subscriber(address, "t")
    receiving = waiting(lambda: [message.data for message in sub])
    if not (pid := os.fork()):
        gevent.get_hub().exception_stream = None
        receiving.join()
        with rbmq.Publisher(address) as pub:
            pub.publish("t", type(receiving.exception).__name__)
            time.sleep(BRIEF)  # Time for the copy of the session to do harm.
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    sub.subscribe("u")
    sub.close()
    say((receiving.get(), sub.reconnects))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with rbmq.Subscriber(address, "t") as sub:
        try:
            signal.setitimer(signal.ITIMER_REAL, BRIEF)
            sub.receive()
        except KeyboardInterrupt:
            say("interrupted")


@pytest.mark.forks
def test_a_fork_leaves_the_parents_client_alone_and_ctrl_c_ends_a_wait(spawn, listen, config, own):
    child = spawn(fork_while_waiting, own(rbmq.Broker(listen, config=config)).address)
    assert child.hear() == ([b"Closed"], 0)
    assert child.hear() == "interrupted"
    assert child.wait() == 0
