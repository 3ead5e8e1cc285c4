"""Everything works after the main thread has ended, when CPython 3.12.0 to 3.12.2 start no thread.

On other versions the test makes the same refusal.
"""

import _thread
import atexit
import sys
import threading

import pytest

import rbmq
import rocketbufs
from tests.support.children import say
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only


def refuse(*arguments):
    raise RuntimeError("can't create new thread at interpreter shutdown")


def use_everything(listen):
    if not (3, 12) <= sys.version_info < (3, 12, 3):
        threading.Thread.start = _thread.start_new_thread = refuse
    with (
        rbmq.Broker(listen) as broker,
        rbmq.Subscriber(broker.address, "t", log="t", consumer="c", timeout=WAIT) as reader,
    ):
        # Nothing but its finalizer closes this one.
        rbmq.Publisher(broker.address, timeout=WAIT).publish("t", b"logged")
        reader.commit(message := reader.receive(WAIT))
        say(message.data)
    with (
        rocketbufs.Listener(listen) as listener,
        rocketbufs.RIn(rocketbufs.Connection(listener.address, timeout=WAIT)) as rin,
        rocketbufs.ROut(listener.accept(WAIT)) as out,
    ):
        out.create_buffer(1, 4096)
        rin.subscribe(1, 4096, timeout=WAIT)
        out.write(1, b"written", timeout=WAIT)
        say(bytes(rin.receive(timeout=WAIT)[1]))


def leave_early(listen, when):
    def late():
        threading.main_thread().join()
        use_everything(listen)

    if when == "at exit":
        atexit.register(use_everything, listen)
    else:
        threading.Thread(target=late).start()


@pytest.mark.parametrize("when", ["after the main thread", "at exit"])
def test_brokers_clients_and_buffers_start_while_the_program_ends(
    spawn, listen, make_config, tmp_path, when
):
    broker = {"data_dir": str(tmp_path / "data"), "logs.t.topics": ["t"], "metrics": "127.0.0.1:0"}
    child = spawn(leave_early, listen, when, config=make_config(broker=broker))
    assert (child.hear(), child.hear()) == (b"logged", b"written")
    child.ends_cleanly()
