"""Programs of the last release against those of this checkout, in both directions.

A script that runs on either build uses only what the release's manual shows.
"""

import asyncio
import contextlib
import hashlib
from pathlib import Path

import pytest

import rbmq
import rocketbufs
from benchmarks import release
from tests.support.builds import say_which_build
from tests.support.children import pause, say
from tests.support.logs import config_with_logs
from tests.support.outages import await_reconnect
from tests.support.users import token, user_keys
from tests.support.waiting import WAIT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("released")]

HEADERS = {"text": "é", "bytes": b"\0", "int": -2, "float": 0.5, "bool": True}
# The last is larger than the buffers, and so passes through them in pieces.
SIZES = [0, 1, 1000, 300_000]


@pytest.fixture(scope="session")
def released():
    return release.released_build()


@pytest.fixture
def run_as(spawn, released):
    """`run_as(build, script, *args)` starts a script on the "released" or the "current" build."""

    def run(build, script, *args, config=None):
        home = released if build == "released" else Path(rbmq.__file__).parents[1]
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(home)
            child = spawn(script, *args, config=config)
        assert child.hear() == str(home)
        return child

    return run


@pytest.fixture(params=[("released", "current"), ("current", "released")], ids="-with-".join)
def builds(request):
    return request.param


@pytest.fixture
def logged(make_config, tmp_path):
    return config_with_logs(make_config, tmp_path / "data")


@pytest.fixture
def clients(builds, run_as, listen, logged):
    """`clients(script)` runs a script of one build against a broker of the other."""

    def run(script, config=logged):
        address = run_as(builds[1], broker, listen, config=config).hear()
        return run_as(builds[0], script, address, config=config)

    return run


def payload(size):
    return hashlib.shake_128(b"%d" % size).digest(size)


def broker(listen):
    say_which_build()
    with rbmq.Broker(listen) as serving:
        say(serving.address)
        pause()


def publisher(address):
    say_which_build()
    with rbmq.Publisher(address, timeout=WAIT) as pub:
        for size in SIZES:
            pub.publish(f"live.{size}", payload(size), HEADERS)
        say(pub.request("live.question", b"ping", timeout=WAIT).data)


def subscriber(address):
    say_which_build()
    with rbmq.Subscriber(address, "live.*", timeout=WAIT) as sub:
        say("subscribed")
        for size in SIZES:
            message = sub.receive(timeout=WAIT)
            say((message.topic, message.data == payload(size), message.headers))
        sub.receive(timeout=WAIT).reply(b"pong")


@pytest.mark.parametrize("broker_build", ["released", "current"])
def test_messages_and_replies_pass_between_clients_of_two_builds(
    builds, broker_build, run_as, listen, logged
):
    address = run_as(broker_build, broker, listen, config=logged).hear()
    sub = run_as(builds[0], subscriber, address, config=logged)
    assert sub.hear() == "subscribed"
    pub = run_as(builds[1], publisher, address, config=logged)
    assert [sub.hear() for _ in SIZES] == [(f"live.{size}", True, HEADERS) for size in SIZES]
    assert pub.hear() == b"pong"
    pub.ends_cleanly()
    sub.ends_cleanly()


def handled(address):
    say_which_build()
    with rbmq.Publisher(address, timeout=WAIT) as pub:
        try:
            for ttl in (1e-6, 3600):
                pub.publish("t", repr(ttl), {"n": 1}, ttl=ttl, urgent=True)
            say("published")
        except ValueError as error:
            say(str(error))


def first_stored(address):
    say_which_build()
    with rbmq.Subscriber(address, "t", log="t", start="earliest", timeout=WAIT) as reader:
        message = reader.receive(timeout=WAIT)
        say((message.offset, message.data, message.headers["n"]))


def test_a_released_reader_is_given_nothing_that_has_expired(run_as, listen, logged):
    address = run_as("current", broker, listen, config=logged).hear()
    assert run_as("current", handled, address, config=logged).hear() == "published"
    assert run_as("released", first_stored, address, config=logged).hear() == (1, b"3600", 1)


def test_a_released_broker_is_too_old_for_a_ttl(run_as, listen, logged):
    address = run_as("released", broker, listen, config=logged).hear()
    assert "upgrade it" in run_as("current", handled, address, config=logged).hear()


def groups_and_filters(address):
    say_which_build()
    # Too long for one request.
    where = f"n IN (3, {', '.join(map(str, range(1000, 1500)))})"
    with (
        rbmq.Subscriber(address, "jobs", where=where, timeout=WAIT) as filtered,
        rbmq.Subscriber(address, "jobs", group="pool", timeout=WAIT) as member,
        rbmq.Publisher(address, timeout=WAIT) as pub,
    ):
        pub.create_topic("jobs", timeout=WAIT)
        pub.publish_batch([("jobs", str(n), {"n": n}) for n in range(5)])
        say(filtered.receive(timeout=WAIT).data)
        say([member.receive(timeout=WAIT).headers["n"] for _ in range(5)])


def test_groups_filters_and_topic_buffers(clients):
    script = clients(groups_and_filters)
    assert (script.hear(), script.hear()) == (b"3", [0, 1, 2, 3, 4])
    script.ends_cleanly()


def logs(address):
    say_which_build()
    with rbmq.Admin(address, timeout=WAIT) as admin, rbmq.Publisher(address, timeout=WAIT) as pub:
        admin.create_log("orders", ["orders.>"], max_age="1d")
        pub.publish_many("orders.new", [b"a", b"b", b"c"])
        pub.flush(WAIT)
        for _ in range(2):
            with rbmq.Subscriber(
                address, ">", log="orders", start="earliest", consumer="billing", timeout=WAIT
            ) as reader:
                reader.commit(message := reader.receive(timeout=WAIT), timeout=WAIT)
                say((message.offset, message.data))
        say([(log["name"], log["next_offset"]) for log in admin.logs()])
        admin.delete_log("orders")
        say([log["name"] for log in admin.stats()["logs"]])


def test_logs_consumers_and_admin(clients):
    script = clients(logs)
    heard = [script.hear() for _ in range(4)]
    assert heard == [(0, b"a"), (1, b"b"), [("orders", 3), ("t", 0)], ["t"]]
    script.ends_cleanly()


def ranges(address):
    say_which_build()
    with rbmq.Publisher(address, timeout=WAIT) as pub:
        pub.publish_many("t", [b"a", b"b", b"c"])
    for end in (2, "latest"):
        try:
            with rbmq.Subscriber(address, "t", log="t", end=end, timeout=WAIT) as reader:
                say([message.data for message in reader])
        except ValueError as error:
            say(str(error))


def test_a_released_broker_ends_a_reading_at_an_offset_and_is_too_old_for_latest(
    run_as, listen, logged
):
    address = run_as("released", broker, listen, config=logged).hear()
    script = run_as("current", ranges, address, config=logged)
    assert script.hear() == [b"a", b"b"]
    assert "lacks the capability 'end'; upgrade it" in script.hear()
    script.ends_cleanly()


def manage(address, folder):
    say_which_build()
    with rbmq.Admin(address, timeout=WAIT) as admin:
        for call in (
            lambda: admin.create_log("jobs", ["jobs"], until_done=True),
            lambda: admin.update_log("t", max_age="1d"),
            lambda: admin.reset_consumer("t", "c", 0),
            lambda: admin.delete_consumer("t", "c"),
            lambda: admin.backup(folder),
        ):
            try:
                call()
            except ValueError as error:
                say(str(error))


def test_a_released_broker_is_too_old_to_be_managed(run_as, listen, logged, tmp_path):
    address = run_as("released", broker, listen, config=logged).hear()
    script = run_as("current", manage, address, str(tmp_path / "backup"), config=logged)
    for _ in range(5):
        assert "lacks the capability 'manage'; upgrade it" in script.hear()
    script.ends_cleanly()
    assert not (tmp_path / "backup").exists()


def with_asyncio(address):
    say_which_build()

    async def main():
        async with (
            rbmq.aio.Subscriber(address, "a", timeout=WAIT) as sub,
            rbmq.aio.Publisher(address, timeout=WAIT) as pub,
        ):
            await pub.publish("a", b"awaited")
            say((await sub.receive(timeout=WAIT)).data)

    asyncio.run(main())


def test_asyncio_clients(clients):
    script = clients(with_asyncio)
    assert script.hear() == b"awaited"
    script.ends_cleanly()


def refusals(address):
    say_which_build()
    secret = token("etl")
    with rbmq.Publisher(address, token=secret, timeout=WAIT) as pub:
        for call in (
            lambda: rbmq.Publisher(address, token="wrong", timeout=WAIT),
            lambda: pub.publish("forbidden", b""),
            lambda: pub.request("allowed", b"", timeout=WAIT),
            lambda: rbmq.Subscriber(address, ">", log="missing", token=secret, timeout=WAIT),
        ):
            try:
                call()
            except rbmq.Error as error:
                say(type(error).__name__)


def test_refusals_arrive_as_the_same_errors(clients, make_config, tmp_path):
    users = user_keys(tmp_path, etl={"publish": ["allowed"], "subscribe": [">"]})
    script = clients(refusals, config_with_logs(make_config, tmp_path / "data", **users))
    heard = [script.hear() for _ in range(4)]
    assert heard == ["NotAuthorized", "NotAuthorized", "NoResponders", "LogError"]


def staged_batch(address):
    """What Spark's exactly-once sink does, which is private, and has moved since the release."""
    say_which_build()
    try:
        from rbmq import _staging as staging
    except ImportError:
        from rbmq import _connector as staging

    writer = staging.id_of("query", None)
    for run in ("first", "second"):
        with staging.StagePublisher(address, writer) as pub:
            pub.publish_many("t", [b"a", b"b"])
        with staging.Committer(address, WAIT) as committer:
            stages = [staging.Staged(pub.stage, 2, "t")]
            say(committer.commit(writer, staging.id_of(run), 7, stages))
    with rbmq.Admin(address, timeout=WAIT) as admin:
        say(admin.logs()[0]["next_offset"])


def test_a_staged_batch_is_committed_once(clients):
    script = clients(staged_batch)
    assert [script.hear() for _ in range(3)] == [True, False, 2]
    script.ends_cleanly()


def through_a_restart(address):
    say_which_build()
    with (
        rbmq.Subscriber(address, "t", log="t", timeout=WAIT) as reader,
        rbmq.Publisher(address, timeout=WAIT) as pub,
    ):
        pub.publish_many("t", [str(n) for n in range(500)])
        say("published")  # and not flushed
        pause()
        pub.publish_many("t", [str(n) for n in range(500, 1000)], timeout=WAIT)
        say([int(reader.receive(timeout=WAIT).data) for _ in range(1000)])


def test_released_clients_miss_and_repeat_nothing_when_their_broker_is_upgraded(
    run_as, listen, logged
):
    old = run_as("released", broker, listen, config=logged)
    script = run_as("released", through_a_restart, address := old.hear(), config=logged)
    assert script.hear() == "published"
    old.kill()
    assert run_as("current", broker, address, config=logged).hear() == address
    script.resume()
    assert script.hear() == list(range(1000))


def sender(listen):
    say_which_build()
    with rocketbufs.Listener(listen) as listener:
        say(listener.address)
        with rocketbufs.ROut(listener.accept(WAIT)) as out:
            out.create_buffer(7, 1 << 19)
            out.wait_for_subscribers(7, timeout=WAIT)
            for _ in range(5):
                out.write(7, payload(SIZES[-1]), timeout=WAIT)
            out.close_buffer(7)


def receiver(address):
    say_which_build()
    with rocketbufs.RIn(rocketbufs.Connection(address, timeout=WAIT)) as rin:
        rin.subscribe(7, 1 << 19, timeout=WAIT)
        while len(segment := rin.receive(timeout=WAIT)[1]):
            say(bytes(segment) == payload(SIZES[-1]))
            rin.data_consumed(7, len(segment))
        say("closed")


def test_segments_pass_between_buffers_of_two_builds(builds, run_as, listen):
    script = run_as(builds[0], receiver, run_as(builds[1], sender, listen).hear())
    assert [script.hear() for _ in range(6)] == [True] * 5 + ["closed"]
    script.ends_cleanly()


def failing_relay(listen):
    say_which_build()
    with (
        rocketbufs.Listener(listen) as listener,
        rocketbufs.RIn(rocketbufs.Connection(listener.address, timeout=WAIT)) as rin,
    ):
        source = rocketbufs.ROut(listener.accept(WAIT))
        source.create_buffer(7)
        rin.subscribe(7, timeout=WAIT)
        say(listener.address)
        with rocketbufs.ROut(listener.accept(WAIT)) as out:
            out.splice(rin, 7)
            out.wait_for_subscribers(7, timeout=WAIT)
            with contextlib.suppress(KeyError), source:
                source.write(7, payload(SIZES[-1]))
                raise KeyError
            pause()


def test_a_released_sink_learns_that_it_was_cut_off(run_as, listen):
    sink = run_as("released", receiver, run_as("current", failing_relay, listen).hear())
    assert sink.hear() is True
    assert sink.wait() == 1
    assert "ConnectionLost" in sink.stderr


def in_a_group(address):
    """Its members are handed their shares at once, as the release's manual says."""
    say_which_build()
    with (
        rbmq.Subscriber(address, "jobs", group="pool", timeout=WAIT) as one,
        rbmq.Subscriber(address, "jobs", group="pool", timeout=WAIT) as other,
        rbmq.Publisher(address, timeout=WAIT) as pub,
    ):
        pub.publish_many("jobs", [str(n) for n in range(10)])
        pub.flush(WAIT)
        say(sorted([int(each.receive(WAIT).data) for _ in range(5)] for each in (one, other)))


def test_released_members_still_take_turns(run_as, listen):
    script = run_as("released", in_a_group, run_as("current", broker, listen).hear())
    assert script.hear() == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]
    script.ends_cleanly()


def member(address):
    say_which_build()
    with rbmq.Subscriber(address, "jobs", group="pool", timeout=WAIT) as jobs:
        say("joined")
        for message in jobs:
            say(int(message.data))


@pytest.mark.parametrize("publisher_build", ["released", "current"])
def test_a_released_member_takes_over_the_backlog_of_a_current_one(
    run_as, listen, config, own, publisher_build
):
    def publish(address):
        say_which_build()
        with rbmq.Publisher(address, timeout=WAIT) as pub:
            pub.publish_many("jobs", [str(n) for n in range(100)])

    address = run_as("current", broker, listen).hear()
    current = own(rbmq.Subscriber(address, "jobs", group="pool", config=config))
    run_as(publisher_build, publish, address).ends_cleanly()
    done = [int(current.receive(WAIT).data)]
    old = run_as("released", member, address)
    assert old.hear() == "joined"
    current.close()
    assert sorted(done + [old.hear() for _ in range(99)]) == list(range(100))


def test_a_released_broker_cannot_resume_a_subscriber_so_that_is_told_of_a_gap(
    run_as, listen, config, own
):
    old, gaps = run_as("released", broker, listen), []
    sub = own(rbmq.Subscriber(address := old.hear(), "t", on_gap=gaps.append, config=config))
    old.kill()
    run_as("released", broker, address).hear()
    await_reconnect(sub)
    own(rbmq.Publisher(address, config=config)).publish("t", b"")
    sub.receive(WAIT)
    assert gaps == [rbmq.Gap("away")]


@pytest.mark.tcp_only
def test_the_benchmark_measures_both_builds(released, config, capsys):
    release.main(config, rounds=1, seconds=0.05)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 9
    assert all(float(row.split()[-4]) > 0 for row in rows)
