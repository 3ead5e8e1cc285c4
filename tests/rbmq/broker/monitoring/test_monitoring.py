"""/metrics and /healthz."""

import asyncio
import contextlib
import errno
import logging
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from http import HTTPStatus
from types import SimpleNamespace

import pytest

import rbmq
from rbmq.broker._monitoring import http as _http
from rbmq.broker._monitoring import metrics as _metrics
from rbmq.broker._monitoring.pages import Monitor
from tests.support.brokers import SMALL_BUFFER, Embedded, expect_numbered, publish_until_held
from tests.support.children import pause, say
from tests.support.logs import config_with_logs, flush_each
from tests.support.monitoring import AWKWARD_NAMES, dial, get, promtool, scrape, series_of
from tests.support.resources import holdings, leaks, resident_bytes, wake_ups
from tests.support.snippets import ROOT
from tests.support.waiting import BRIEF, WAIT, background, until

pytestmark = pytest.mark.tcp_only

ANY_PORT = "127.0.0.1:0"
MANUAL = ROOT / "docs" / "monitoring.md"
# The limits that the manual gives.
MOST_NAMED = 100
MOST_CONNECTIONS = 32
MOST_HEAD_BYTES = 16 << 10

HEALTHY = (200, "ok\n")
UNANSWERED = (503, "the control plane has not answered for 2 s\n")


@pytest.fixture
def monitored(make_config):
    return make_config(broker={"metrics": ANY_PORT})


def health(address):
    """The first answer for which the control plane is not too slow."""
    return until(lambda: (answer := get(address, "/healthz")) != UNANSWERED and answer)


def exchange(address, *parts):
    with dial(address) as client, client.makefile("rb") as answer:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for part in parts:
            client.sendall(part)
        return answer.read()


def padded(size):
    return b"GET /metrics HTTP/1.1\r\nPadding: ".ljust(size - 4, b"x") + b"\r\n\r\n"


def serve(listen):
    with rbmq.Broker(listen) as broker:
        say((broker.metrics_address, sorted({"h11", "prometheus_client"} & set(sys.modules))))
        pause()


def test_metrics_are_off_by_default_and_then_load_nothing(spawn, listen):
    assert spawn(serve, listen).hear() == (None, [])


def test_the_totals_count_what_has_happened(mq, address):
    subscribers, pub, _ = [mq.subscriber("a") for _ in range(2)], mq.publisher(), mq.admin()
    pub.publish_many("a", [b"12345"] * 3)
    pub.publish("nobody", b"1")
    pub.flush(WAIT)
    for sub in subscribers:
        sub.receive(timeout=WAIT)
    expected = {
        "messages_in_total": 4,
        "bytes_in_total": 16,
        "messages_out_total": 6,
        "bytes_out_total": 30,
        "messages_unmatched_total": 1,
        "messages_dropped_total": 0,
    }
    metrics = scrape(address)
    assert {name: metrics[f"rbmq_{name}"][()] for name in expected} == expected
    assert metrics["rbmq_connections"] == {("publisher",): 1, ("subscriber",): 2, ("admin",): 1}
    assert metrics["rbmq_refusals_total"][("token",)] == 0


def test_it_tells_of_the_memory_of_the_brokers_process(spawn, listen, monitored):
    child = spawn(serve, listen, config=monitored)
    address, _ = child.hear()

    def agrees():
        told = scrape(address)["process_resident_memory_bytes"][()]
        return told == pytest.approx(resident_bytes(child.pid), rel=0.05)

    until(agrees)


def test_brokers_in_one_process_have_metrics_of_their_own(mq, address, listen, monitored, own):
    other = Embedded(listen, monitored, own)
    assert other.still_serves()
    assert scrape(other.broker.metrics_address)["rbmq_messages_in_total"] == {(): 1}
    assert scrape(address)["rbmq_messages_in_total"] == {(): 0}


def test_it_tells_who_holds_whom_back_until_that_ends(mq, address):
    sub = mq.subscriber("a", name="slow")
    count = publish_until_held(mq.publisher(name="etl"), "a")
    until(lambda: mq.broker.stats()["subscribers"][0]["backlog"] > SMALL_BUFFER / 2)
    until(lambda: "rbmq_held_seconds" in scrape(address))
    before, metrics, after = mq.broker.stats(), scrape(address), mq.broker.stats()
    assert list(metrics["rbmq_held_seconds"]) == [("etl", "slow")]
    assert metrics["rbmq_held_publishers"] == {(): 1}
    blocked = metrics["rbmq_blocked_seconds_total"][()]
    assert before["blocked_seconds"] < blocked < after["blocked_seconds"]
    least, most = (stats["subscribers"][0]["backlog"] for stats in (before, after))
    assert least <= metrics["rbmq_subscriber_backlog_bytes"][("slow",)] <= most
    expect_numbered(sub, range(count))
    until(lambda: "rbmq_held_seconds" not in scrape(address))


def test_it_tells_of_logs_and_of_the_lag_of_consumers(mq, address):
    flush_each(mq.publisher(), range(5))
    mq.reader(consumer="behind").commit(0)
    mq.reader(consumer="ahead").commit(3)
    metrics = scrape(address)
    assert metrics["rbmq_consumer_lag_messages"] == {("behind", "t"): 4, ("ahead", "t"): 1}
    expected = {"next_offset": 5, "lag_messages": 5, "lag_max_messages": 4, "troubled": 0}
    assert {name: metrics[f"rbmq_log_{name}"][("t",)] for name in expected} == expected
    assert metrics["rbmq_log_size_bytes"][("t",)] == mq.entry()["bytes"]


def test_consumers_that_are_not_named_still_count(mq, address):
    flush_each(mq.publisher(), range(5))
    lags = {"a": 1, **{f"b{number}": 3 + number % 2 for number in range(MOST_NAMED)}, "c": 2}
    for name, lag in lags.items():
        with mq.reader(consumer=name) as reader:
            reader.commit(4 - lag)
    metrics = scrape(address)
    named = {(name, "t"): lag for name, lag in lags.items() if lag > 2}
    assert metrics["rbmq_consumer_lag_messages"] == named
    assert metrics["rbmq_log_consumers"] == {("t",): len(lags)}
    assert metrics["rbmq_log_lag_messages"] == {("t",): sum(lags.values())}


def test_awkward_equal_and_missing_names_pass_promtool_and_the_manual_has_each_metric(mq, address):
    for name in [*AWKWARD_NAMES, "twin", "twin", None, None, "(unnamed)"]:
        mq.subscriber("a", name=name)
    mq.subscriber("b", group=AWKWARD_NAMES[1])
    flush_each(mq.publisher(), [0])
    for name in AWKWARD_NAMES:
        mq.reader(consumer=name, name="twin").commit(0)
        mq.worker(group=name, name="twin")
        mq.subscriber("c", name=name, on_slow="drop")
    publish_until_held(mq.publisher(name=AWKWARD_NAMES[0]), "a")
    until(lambda: "rbmq_held_seconds" in scrape(address))
    _, text = get(address, "/metrics")
    promtool("metrics", text=text)
    assert text.replace("\n", "").isprintable()
    metrics = series_of(text)
    names = {name for (name,) in metrics["rbmq_subscriber_backlog_bytes"]}
    assert {'say "hi" \\', r"two\nlines", r"\x1b[2J", "日本語", "twin", "(unnamed)"} <= names
    documented = set(re.findall(r"\brbmq_\w+", MANUAL.read_text(encoding="utf-8")))
    of_a_lone_broker = {name for name in documented if not re.match("rbmq_(cluster|tenant)_", name)}
    assert of_a_lone_broker == {name for name in metrics if name.startswith("rbmq_")}


def test_the_alert_rules_of_the_manual_pass_promtool(tmp_path):
    blocks = re.findall(r"```yaml\n(groups:.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "rules.yml").write_text(*blocks)
    promtool("rules", tmp_path / "rules.yml", text="")


def test_a_crowd_gives_the_largest_by_name_and_totals_of_all(mq):
    stats, crowd = mq.broker.stats(), range(10_000)
    stats["subscribers"] = [
        {"id": n, "name": f"s{n}", "tenant": None, "backlog": n, "on_slow": "drop"} for n in crowd
    ]
    held = {"held_by": "s0", "held_by_id": 0, "backlog": 1, "tenant": None}
    stats["publishers"] = [held | {"name": f"p{n}", "held_for": n} for n in crowd]
    consumers = [{"name": f"c{n}", "lag": n} for n in crowd]
    log = stats["logs"][0] | {"consumers": consumers, "consumer_count": 0, "total_lag": 0}
    stats["logs"] = [log | {"name": name} for name in "ab"]
    metrics = series_of(_metrics.exposition(stats, []).decode())
    assert max(map(len, metrics.values())) == MOST_NAMED
    assert min(metrics["rbmq_subscriber_backlog_bytes"].values()) == 9900
    assert min(metrics["rbmq_held_seconds"].values()) == 9900
    assert min(metrics["rbmq_consumer_lag_messages"].values()) == 9950
    assert metrics["rbmq_backlog_bytes"][("subscriber",)] == sum(crowd)
    assert metrics["rbmq_backlog_max_bytes"][("subscriber",)] == 9999


def test_a_control_plane_that_hangs_is_unhealthy(listen, make_config, own):
    mq = Embedded(listen, make_config(broker={"metrics": ANY_PORT, "max_connections": 1}), own)
    address, log = mq.broker.metrics_address, logging.getLogger("rbmq.broker")
    hanging, released = threading.Event(), threading.Event()

    def hang(record):
        hanging.set()
        released.wait()

    mq.publisher()
    assert health(address) == HEALTHY
    log.addFilter(hang)
    try:
        # The control plane logs that it refuses this one.
        refused = background(mq.publisher, timeout=0)
        assert hanging.wait(WAIT)
        checks = [background(get, address, "/healthz") for _ in range(3)]
        assert {check.result(WAIT) for check in checks} == {UNANSWERED}
    finally:
        released.set()
        log.removeFilter(hang)
    assert health(address) == HEALTHY
    assert isinstance(refused.exception(WAIT), rbmq.ConnectionLost)


def test_a_control_plane_that_hangs_is_asked_once():
    asked = []

    def ask(question):
        asked.append(Future())
        return asked[-1]

    async def check():
        monitor = Monitor(SimpleNamespace(ask=ask, is_stopping=False))
        overlapping = await asyncio.gather(*(monitor.page("/healthz") for _ in range(3)))
        return [*overlapping, await monitor.page("/healthz")]

    assert [(page.status, page.body.decode()) for page in asyncio.run(check())] == [UNANSWERED] * 4
    assert len(asked) == 1


def test_a_broker_that_drains_is_unhealthy_and_still_has_metrics(mq, address, monkeypatch):
    monkeypatch.setattr("rbmq.broker._drain.PATIENCE", 2 * WAIT)
    # It would otherwise take all that the broker has left, whether it reads or not.
    monkeypatch.setattr("rbmq._client.subscriber._MOST_INBOXES", 1)
    sub, pub = mq.subscriber("a"), mq.publisher()
    publish_until_held(pub, "a")
    until(lambda: "rbmq_held_seconds" in scrape(address))
    closing = background(mq.broker.close)
    until(lambda: get(address, "/healthz") == (503, "the broker is draining\n"))
    assert scrape(address)["rbmq_held_publishers"] == {(): 1}
    sub.close()
    closing.result(WAIT)
    with contextlib.suppress(TimeoutError):
        pub.close(0)
    with pytest.raises(ConnectionRefusedError):
        dial(address)


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"GET /metrics?verbose HTTP/1.0\n\n", 200),
        (b"GET / HTTP/1.1\r\n\r\n", 404),
        (b"GET /<script> HTTP/1.1\r\nHost: <script>\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 405),
        (b"CONNECT /metrics HTTP/1.1\r\nUpgrade: websocket\r\n\r\n", 405),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 400),
        (b"GET /\x1b[2J HTTP/1.1\r\n\r\n", 400),
        (b"GET /metrics HTTP/1.1\r\n<script>\r\n\r\n", 400),
        (b"\x16\x03\x01\n\n", 400),
        pytest.param(b"x" * MOST_HEAD_BYTES, 400, id="endless"),
        pytest.param(padded(MOST_HEAD_BYTES), 200, id="longest"),
        pytest.param(padded(MOST_HEAD_BYTES + 1)[:-1], 400, id="too long"),
        pytest.param(b"GET / HTTP/1.1\nContent-Length: %s\n\n" % (b"9" * 5000), 400, id="vast"),
    ],
)
def test_any_request_gets_an_answer_and_no_line_in_the_log(address, caplog, request_, status):
    caplog.set_level("DEBUG", "rbmq")
    answer = exchange(address, request_)
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert not re.search(rb"<script>|[^ -~\r\n]", answer)
    assert caplog.messages == []


def test_the_health_check_ignores_a_query(address):
    until(lambda: exchange(address, b"GET /healthz?verbose HTTP/1.0\n\n").endswith(b"\r\n\r\nok\n"))


def test_a_request_may_come_in_pieces(address):
    pieces = [bytes([byte]) for byte in b"GET /metrics HTTP/1.1\r\nAccept: */*\r\n\r\n"]
    assert exchange(address, *pieces).startswith(b"HTTP/1.1 200 ")


@pytest.mark.parametrize(("end", "status"), [(b"\r\n", 200), (b"", 400)])
def test_a_client_that_has_shut_its_own_side_gets_an_answer(address, end, status):
    with dial(address) as client, client.makefile("rb") as answer:
        client.sendall(b"GET /metrics HTTP/1.1\r\n" + end)
        client.shutdown(socket.SHUT_WR)
        assert answer.read().startswith(b"HTTP/1.1 %d " % status)


def test_head_gets_no_body(address):
    answer = exchange(address, b"HEAD /metrics HTTP/1.1\r\n\r\n")
    assert answer.startswith(b"HTTP/1.1 200 ")
    assert answer.endswith(b"\r\n\r\n")


def test_it_serves_after_the_main_thread_has_ended(spawn, listen, monitored):
    def leave_early(listen):
        def late():
            threading.main_thread().join()
            say(broker.metrics_address)
            pause()

        broker = rbmq.Broker(listen)
        threading.Thread(target=late).start()

    child = spawn(leave_early, listen, config=monitored)
    address = child.hear()
    assert health(address) == HEALTHY
    assert scrape(address)["rbmq_messages_in_total"] == {(): 0}
    child.resume()
    child.ends_cleanly()


def test_silent_and_slow_clients_take_no_threads_few_descriptors_and_delay_nothing(
    spawn, listen, monitored, own
):
    child = spawn(serve, listen, config=monitored)
    address, _ = child.hear()
    before = holdings(child.pid)
    for number in range(5 * MOST_CONNECTIONS):
        own(dial(address)).sendall(b"GET /met" * (number % 2))
    assert get(address, "/metrics")[0] == 200
    now = holdings(child.pid)
    assert now["threads"] == before["threads"]
    assert now["descriptors"] <= before["descriptors"] + MOST_CONNECTIONS
    child.resume()
    child.ends_cleanly()


def test_a_client_that_does_not_read_delays_neither_another_nor_close(monkeypatch, own):
    async def more_than_sockets_hold(path):
        return _http.Response(HTTPStatus.OK, b"#" * (16 << 20))

    monkeypatch.setattr(_http, "_EXCHANGE_TIME", 10 * WAIT)
    server = own(_http.HttpServer(socket.create_server(("127.0.0.1", 0))))
    server.serve(more_than_sockets_hold)
    with dial(str(server.address)) as client:
        client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert client.recv(1) == b"H"
        status, text = get(str(server.address), "/metrics")
        assert (status, len(text)) == (200, 16 << 20)
        background(server.close).result(WAIT)


def test_a_broker_that_closes_hangs_up_on_a_silent_client(mq, address, monkeypatch):
    monkeypatch.setattr(_http, "_EXCHANGE_TIME", 10 * WAIT)
    with dial(address) as client:
        # Connections are accepted in order.
        assert health(address) == HEALTHY
        background(mq.broker.close).result(WAIT)
        assert client.recv(1) == b""


def test_a_silent_client_is_hung_up_on(address, monkeypatch):
    monkeypatch.setattr(_http, "_EXCHANGE_TIME", BRIEF)
    with dial(address) as client:
        assert client.recv(1) == b""


def test_it_serves_again_once_the_process_has_descriptors_again(spawn, listen, monitored):
    def serve_and_tell_of_failures(listen):
        def accept(listening, accept=socket.socket.accept):
            try:
                return accept(listening)
            except OSError as error:
                say(error.errno)
                raise

        socket.socket.accept = accept
        with rbmq.Broker(listen) as broker:
            say(broker.metrics_address)
            pause()

    child = spawn(serve_and_tell_of_failures, listen, config=monitored)
    address = child.hear()
    _, hard = limits = resource.prlimit(child.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(child.pid, resource.RLIMIT_NOFILE, (3, hard))
    check = background(health, address)
    assert child.hear() == errno.EMFILE
    resource.prlimit(child.pid, resource.RLIMIT_NOFILE, limits)
    assert check.result(WAIT) == HEALTHY


@pytest.mark.sleeps_soundly
def test_it_sleeps_while_nobody_asks(spawn, listen, monitored):
    child = spawn(serve, listen, config=monitored)
    scrape(child.hear()[0])

    def sleeps():
        before = wake_ups(child.pid)
        time.sleep(10 * BRIEF)
        return wake_ups(child.pid) == before

    until(sleeps)


def test_closing_leaves_nothing_open(listen, monitored):
    def use():
        with rbmq.Broker(listen, config=monitored) as broker, dial(broker.metrics_address):
            scrape(broker.metrics_address)
            broker.close()

    assert leaks(use, times=10) == {}


def test_a_port_in_use_is_an_error_that_leaves_nothing_open(listen, make_config, address, tmp_path):
    config = config_with_logs(make_config, tmp_path / "other", metrics=address)

    def use():
        with pytest.raises(OSError, match=f"metrics on {address}: the port is in use; stop"):
            rbmq.Broker(listen, config=config)

    assert leaks(use, times=10) == {}


@pytest.mark.parametrize(("host", "warnings"), [("localhost", 0), ("[::1]", 0), ("0.0.0.0", 1)])
def test_it_warns_if_other_machines_can_reach_it(make_config, caplog, host, warnings):
    rbmq.Broker(ANY_PORT, config=make_config(broker={"metrics": f"{host}:0"})).close()
    assert caplog.text.count("no TLS and no token") == warnings


@pytest.mark.forks
def test_a_forked_child_neither_disturbs_the_port_nor_keeps_it(spawn, listen, monitored):
    def fork(listen):
        broker = rbmq.Broker(listen)
        say(broker.metrics_address)
        pause()
        if os.fork() == 0:
            broker.close()
            return
        os.wait()
        if os.fork() == 0:
            say("forked")
        pause()
        os._exit(0)

    parent = spawn(fork, listen, config=monitored)
    address = parent.hear()
    with dial(address) as early:
        assert health(address) == HEALTHY
        parent.resume()
        assert parent.hear() == "forked"
        assert health(address) == HEALTHY
        parent.signal(signal.SIGKILL)
        parent.wait()
        assert early.recv(1) == b""
    socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))).close()
    assert parent.stderr == ""
