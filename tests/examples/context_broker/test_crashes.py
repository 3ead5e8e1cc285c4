import http.client
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import rbmq
from examples.context_broker.connection import QUEUE_LOG, STATE_LOG
from examples.context_broker.store import SLACK
from tests.examples.context_broker.support import Client, Receiver, Server
from tests.support.waiting import WAIT, Calls, background, blocked, still_waits, until


class Rbmq:
    """A broker in a process of its own, which comes back at the same address."""

    def __init__(self, folder, listen):
        self._config = folder / "rbmq.toml"
        self._config.write_text('[broker]\ndata_dir = "data"\nresume_within = "200ms"\n')
        self.address = listen
        self.start()

    def start(self):
        script = (
            "import rbmq, sys; broker = rbmq.Broker(sys.argv[1], config=sys.argv[2]);"
            "print(broker.address, flush=True); sys.stdin.read()"
        )
        command = [sys.executable, "-c", script, self.address, self._config]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.address = self.process.stdout.readline().decode().strip()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def close(self):
        with self.process:
            self.process.kill()

    def checkpoint(self):
        return next(x for x in self.log(STATE_LOG)["consumers"] if x["name"] == "checkpoint")

    def log(self, name):
        with rbmq.Admin(self.address) as admin:
            return next(each for each in admin.logs() if each["name"] == name)


@pytest.fixture
def broker(tmp_path, listen, own):
    return own(Rbmq(tmp_path, listen))


@pytest.fixture
def ngsi(broker, own):
    return Client(own(Server(f"--broker={broker.address}", "--allow=127.0.0.1")))


def test_entities_and_due_notifications_survive_a_kill(tmp_path, own):
    server = own(Server(f"--data-dir={tmp_path}", "--allow=127.0.0.1"))
    ngsi, receiver = Client(server, "madrid", "/centre"), own(Receiver())
    ngsi.put("gone")
    ngsi.ok("DELETE", "/v2/entities/gone")
    ngsi.ok("DELETE", ngsi.subscribe(receiver.url))
    receiver.awake.clear()
    path = ngsi.subscribe(receiver.url, condition={"expression": {"q": "n>0"}})
    for number in range(4):
        ngsi.put(f"e{number % 2}", n=number, at=("geo:point", "40,-3"))
    before = ngsi.get("/v2/entities", attrs="*,dateCreated", metadata="dateModified")
    server.kill_and_restart()
    assert ngsi.get("/v2/entities", attrs="*,dateCreated", metadata="dateModified") == before
    assert ngsi.ids(georel="near;maxDistance:1", geometry="point", coords="40,-3") == ["e0", "e1"]
    assert ngsi.get("/v2/subscriptions") == [ngsi.get(path)]
    receiver.awake.set()
    assert set(receiver.take_until("n", 3)) == {1, 2}


@pytest.mark.slow
def test_nothing_is_answered_or_shown_before_it_is_on_disk(ngsi, broker):
    ngsi.put("e", n=0)
    broker.freeze()
    update = blocked(ngsi.put, "e", n=1)
    query = background(ngsi.ids, q="n==1")
    # It finds nothing if it overtakes the update.
    assert still_waits(query) or query.result() == []
    broker.close()
    broker.start()
    update.result(WAIT)
    query.result(WAIT)
    ngsi.server.kill_and_restart()
    assert ngsi.ids(q="n==1") == ["e"]


@pytest.mark.slow
def test_without_rbmq_a_change_is_refused_in_time(ngsi, broker):
    broker.close()
    assert ngsi.request("POST", "/v2/entities", {"id": "e"}).error == (503, "ServiceUnavailable")
    broker.start()
    ngsi.put("later")
    assert "later" in ngsi.ids()


@pytest.mark.slow
def test_kills_at_any_moment_lose_nothing_that_was_acknowledged(ngsi, broker, own):
    """Each writer counts up, and edits its subscription, while checkpoints are being written."""
    stop, receivers = threading.Event(), [own(Receiver()) for _ in range(3)]

    progress = Calls()

    def write(name, path):
        acknowledged = []
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            try:
                ngsi.put(name, n=number, odd=number % 2 == 1, padding=str(number).ljust(30_000))
                acknowledged.append(number)
                progress()
                if number % 10 == 0:
                    ngsi.ok("PATCH", path, {"description": str(number)})
            except (OSError, http.client.HTTPException):
                time.sleep(0.02)
        return acknowledged

    writers = {}
    for name, receiver in zip("abc", receivers, strict=True):
        chosen = {"entities": [{"id": name}], "condition": {"expression": {"q": "odd==true"}}}
        path = ngsi.subscribe(receiver.url, notification={"attrs": ["n"]}, **chosen)
        writers[name] = background(write, name, path)
    chance = random.Random(1)
    for victims in [[ngsi.server], [broker], [broker, ngsi.server]] * 4:
        progress.take(chance.randrange(100, 400))
        for each in victims:
            each.close()
        for each in victims:
            each.start()
    stop.set()
    for (name, writer), receiver in zip(writers.items(), receivers, strict=True):
        acknowledged = writer.result(WAIT)
        assert ngsi.get(f"/v2/entities/{name}/attrs/n/value") >= acknowledged[-1]
        ngsi.put(name, n=-1, odd=True)
        heard = receiver.take_until("n", -1)
        assert set(heard) >= {number for number in acknowledged if number % 2}
        assert all(number % 2 for number in heard)
        assert list(dict.fromkeys(heard)) == sorted(set(heard))
    assert broker.checkpoint()["next_offset"] > 0


@pytest.mark.slow
def test_throttling_goes_on_across_a_kill(ngsi, broker, receiver):
    path = ngsi.subscribe(receiver.url, throttling=3600)
    ngsi.put("first")
    until(lambda: ngsi.get(path)["notification"].get("lastSuccess"))
    ngsi.server.kill_and_restart()
    ngsi.put("too-soon")
    ngsi.ok("PATCH", path, {"throttling": 0})
    ngsi.put("last")
    assert set(receiver.take_until("id", "last")) == {"first"}


@pytest.mark.slow
def test_the_log_stays_short_and_still_rebuilds_everything(ngsi, broker, receiver):
    for name in ("z", "gone", "a"):
        ngsi.put(name, n=1)
    ngsi.ok("DELETE", "/v2/entities/gone")
    ngsi.ok("DELETE", ngsi.subscribe(receiver.url))
    path = ngsi.subscribe(receiver.url, entities=[{"id": "z"}])
    for number in range(400):
        ngsi.put("busy", text=str(number).ljust(250_000))
    # Each change took 500 kB, and RBMQ deletes whole files of 64 MiB.
    until(lambda: broker.checkpoint()["lag"] < 20)
    until(lambda: broker.log(STATE_LOG)["bytes"] < (64 << 20) + 2 * SLACK)
    before = ngsi.get("/v2/entities"), ngsi.get(path)
    ngsi.server.kill_and_restart()
    assert (ngsi.get("/v2/entities"), ngsi.get(path)) == before
    assert ngsi.ids() == ["z", "a", "busy"]
    ngsi.put("z", n=2)
    assert receiver.take(1, "n") == [2]


@pytest.mark.slow
def test_a_stop_repeats_nothing_and_keeps_the_counters(ngsi, receiver):
    path = ngsi.subscribe(receiver.url)
    ngsi.put("first")
    until(lambda: ngsi.get(path)["notification"].get("lastSuccess"))
    ngsi.server.process.terminate()
    assert ngsi.server.process.wait(WAIT) == 0
    ngsi.server.start()
    assert ngsi.get(path)["notification"]["timesSent"] == 1
    ngsi.put("second")
    assert receiver.take(2, "id") == ["first", "second"]


@pytest.mark.slow
def test_a_dead_receiver_is_given_up_on_and_its_queue_empties(broker, own):
    ngsi = Client(own(Server(f"--broker={broker.address}", "--allow=127.0.0.1", "--retry-for=1")))
    receiver = own(Receiver(503))
    ngsi.subscribe(receiver.url)
    for number in range(3):
        ngsi.put("e", n=number)
    until(lambda: [each["done"] for each in broker.log(QUEUE_LOG)["groups"]] == [3])
    receiver.status = 204
    ngsi.put("e", n=3)
    assert receiver.take(1, "n") == [3]


@pytest.mark.slow
def test_a_notification_that_aged_during_a_stop_is_still_tried(broker, own):
    ngsi = Client(own(Server(f"--broker={broker.address}", "--allow=127.0.0.1", "--retry-for=2")))
    receiver = own(Receiver(503))
    path = ngsi.subscribe(receiver.url)
    ngsi.put("e")
    until(lambda: ngsi.get(path)["notification"].get("failsCounter"))
    ngsi.server.process.terminate()
    ngsi.server.process.wait(WAIT)
    time.sleep(2)
    receiver.status = 204
    ngsi.server.start()
    assert receiver.take(1, "id") == ["e"]


@pytest.mark.slow
def test_a_second_context_broker_takes_over_from_the_first(ngsi, broker, own):
    ngsi.put("e")
    second = Client(own(Server(f"--broker={broker.address}")))
    assert ngsi.server.process.wait(WAIT) == 1
    assert second.ids() == ["e"]
