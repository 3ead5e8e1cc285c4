import os
import signal
import socket

import pytest

import rbmq
from tests.support.brokers import await_backlog, record_size
from tests.support.monitoring import get
from tests.support.nats import Talker, connect
from tests.support.waiting import WAIT


def address_of(daemon):
    announcement, address = daemon.err_line().rsplit(maxsplit=1)
    assert announcement == "listening on"
    return address


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_exits_0(start, listen, number):
    daemon = start("broker", "--listen", listen)
    address_of(daemon)
    daemon.send_signal(number)
    assert daemon.finish() == (0, b"", "")


def test_what_waits_for_a_slow_subscriber_arrives_after_sigterm(start, own, listen, make_config):
    constants = {"rbmq.broker._inlets._WARN_AFTER": 0.2}
    daemon = start("broker", "--listen", listen, constants=constants)
    address = address_of(daemon)
    small = make_config(buffer_size="4KiB")
    subscriber = own(rbmq.Subscriber(address, "t", config=small, name="slow\x1b[2J"))
    payloads = [b"%0100d" % index for index in range(500)]
    publisher = start("pub", "t", "--address", address)
    publisher.stdin.write(b"\n".join([*payloads, b""]))
    publisher.stdin.close()
    assert r"slow\x1b[2J" in publisher.err_line()
    with rbmq.Admin(address, config=small, timeout=WAIT) as admin:
        await_backlog(admin, len(payloads) - 4096 // record_size(100), size=100)
    daemon.terminate()
    assert [subscriber.receive(timeout=WAIT).data for _ in payloads] == payloads
    assert (daemon.wait(WAIT), publisher.wait(WAIT)) == (0, 0)


@pytest.fixture(params=["path", "abstract"])
def supervisor(request, own):
    """The socket on which systemd would listen, and the environment that names it."""
    listening = own(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    listening.settimeout(WAIT)
    if request.param == "abstract":
        listening.bind("")
        return listening, {"NOTIFY_SOCKET": "@" + os.fsdecode(listening.getsockname()[1:])}
    listening.bind(path := str(request.getfixturevalue("tmp_path") / "n"))
    return listening, {"NOTIFY_SOCKET": path}


def test_it_tells_systemd_when_it_is_ready_and_when_it_stops(start, listen, config, supervisor):
    systemd, env = supervisor
    daemon = start("broker", "--listen", listen, env=env)
    assert systemd.recv(100) == b"READY=1"
    rbmq.Admin(address_of(daemon), config=config, timeout=0).close()
    daemon.terminate()
    assert systemd.recv(100) == b"STOPPING=1"
    assert daemon.finish() == (0, b"", "")


def test_one_that_cannot_start_never_says_that_it_is_ready(run, broker, supervisor, monkeypatch):
    systemd, env = supervisor
    monkeypatch.setenv("NOTIFY_SOCKET", env["NOTIFY_SOCKET"])
    assert run("broker", "--listen", broker.address)[0] == 1
    systemd.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.recv(100)


def test_the_config_says_where_to_listen(start, listen, make_config):
    daemon = start("broker", "--config", make_config(broker={"listen": listen}))
    assert not address_of(daemon).endswith((":0", ":7420"))


@pytest.mark.every_transport
def test_a_port_in_use_exits_1_and_is_named(start, broker):
    status, _, err = start("broker", "--listen", broker.address).finish()
    assert status == 1
    assert broker.address in err
    assert "in use" in err


@pytest.mark.tcp_only
def test_the_second_line_says_where_the_metrics_are(start, listen, make_config):
    config = make_config(broker={"metrics": "127.0.0.1:0"})
    daemon = start("broker", "--listen", listen, "--config", config)
    address_of(daemon)
    announcement, address = daemon.err_line().rsplit(maxsplit=1)
    assert (announcement, get(address, "/healthz")) == ("metrics on", (200, "ok\n"))
    daemon.terminate()
    assert daemon.finish() == (0, b"", "")


@pytest.mark.tcp_only
def test_it_says_where_nats_clients_are_served(start, own, listen):
    daemon = start("broker", "--listen", listen, "--nats", "127.0.0.1:0")
    address_of(daemon)
    announcement, address = daemon.err_line().rsplit(maxsplit=1)
    assert (announcement, own(Talker(address)).sync(connect())) == ("NATS clients on", [])


@pytest.mark.tcp_only
def test_listening_beyond_loopback_without_users_takes_anonymous(run, start):
    status, _, err = run("broker", "--listen", "0.0.0.0:0")
    assert status == 1
    assert "[broker.users]" in err
    assert "--anonymous" in err
    daemon = start("broker", "--listen", "0.0.0.0:0", "--anonymous")
    assert address_of(daemon).startswith("0.0.0.0:")
    daemon.terminate()
    assert daemon.finish() == (0, b"", "")
