"""What one user of a tenant cannot do to another."""

import ctypes

import pytest

import rbmq
from tests.support.brokers import FLOOD, Separate, numbered, publish_numbered
from tests.support.children import pause, say
from tests.support.tenants import tenants_in, users_in
from tests.support.waiting import BRIEF, WAIT, background, until

SLOWEST = " OR ".join(f"h LIKE '%{'a_' * 120}{n}%'" for n in range(370))


@pytest.fixture
def mq(start, tmp_path):
    users = users_in(tmp_path, shop={}, thief={}, one={"groups": "g"}, two={"groups": ["g"]})
    return start(broker={"users": users})


def test_a_reply_address_cannot_be_taken(mq, monkeypatch):
    service = mq["shop"].subscriber("ask")
    monkeypatch.setattr("random.SystemRandom.choice", lambda *_: 1 << 40)
    thief, victim = mq["thief"].publisher(), mq["shop"].publisher()
    seen, stream = [], service._responder._stream

    class Spy:
        def send(self, kind, address, *rest):
            seen.append(address)
            stream.send(kind, address, *rest)

    service._responder._stream = Spy()

    def ask(client):
        asking = background(client.request, "ask", b"", timeout=WAIT)
        service.receive(WAIT).reply(client._hello.identity)
        assert asking.result(WAIT).data == client._hello.identity.encode()

    ask(victim)
    ask(thief)
    # Not even while its owner is away, with the address that a request has shown.
    victim.close()
    monkeypatch.setattr("random.SystemRandom.choice", lambda *_: seen[0])
    ask(mq["thief"].publisher())
    assert len(set(seen)) == 3


def test_another_users_group_cannot_be_joined(mq, caplog):
    members = [mq[user].subscriber("t", group="g") for user in ("shop", "thief", "one")]
    talker = mq["two"].talker("u g"), mq["shop"].talker("u g")
    pub = mq["shop"].publisher()
    publish_numbered(pub, range(20))
    for member in members:
        assert [member.receive(WAIT).data for _ in range(20)] == list(map(numbered, range(20)))
    pub.publish("u", b"each")
    assert [each.read().payload for each in talker] == [b"each"] * 2
    assert caplog.text.count("add it to `groups` of both") == 1


def test_users_that_list_a_group_share_it(mq):
    members, got = [mq[user].subscriber("t", group="g") for user in ("one", "two")], []
    for member in members:
        background(lambda member=member: got.extend(message.data for message in member))
    with mq["shop"].publisher() as pub:
        publish_numbered(pub, range(FLOOD))
    until(lambda: len(got) >= FLOOD)
    assert sorted(got) == sorted(map(numbered, range(FLOOD)))
    mq.reload(broker={"users": {"two": {"groups": []}}})
    until(lambda: members[1].reconnects == 1)
    assert members[0].reconnects == 0


def writable_mappings():
    """The rings and pools of this process, which a publisher could write to at any time."""
    with open("/proc/self/maps") as maps:
        rows = [line.split() for line in maps if "memfd:" in line]
    return [[int(n, 16) for n in row[0].split("-")] for row in rows if row[1] == "rw-s"]


def tamper(address, config, token, size):
    """A publisher that rewrites all that it can reach, once the broker has its messages."""
    pub = rbmq.Publisher(address, config=config, token=token)
    pub.publish_many("open", [b"good" * (size // 4)] * 3)
    pause()
    for start, end in writable_mappings():
        memory = ctypes.string_at(start, end - start)
        ctypes.memmove(
            start, memory.replace(b"open", b"shut").replace(b"good", b"evil"), end - start
        )
    say("done")
    pause()


@pytest.mark.shm_only
@pytest.mark.parametrize("zero_copy", [False, True])
@pytest.mark.parametrize("size", [3000, 40_000])
def test_a_message_cannot_be_changed_after_its_topic_was_checked(
    start, tmp_path, spawn, size, zero_copy
):
    users = users_in(tmp_path, root={}, thief={"publish": ["open"], "zero_copy": zero_copy})
    mq = start(buffer_size="256KiB", broker={"users": users})
    config = rbmq.Config.load(mq.config).replace(buffer_size="4KiB")
    sub = mq["root"].subscriber("open", config=config)
    thief = spawn(tamper, mq.address, str(mq.config), mq["thief"].token, size)
    until(
        lambda: mq.broker.stats()["messages_in"] and mq.broker.stats()["publishers"][0]["backlog"]
    )
    thief.resume()
    assert thief.hear() == "done"
    if zero_copy:  # Which shows that this test can tell.
        with pytest.raises((AssertionError, TimeoutError)):
            assert [sub.receive(10 * BRIEF).data for _ in range(3)] == [b"good" * (size // 4)] * 3
    else:
        messages = [sub.receive(WAIT) for _ in range(3)]
        assert messages == [rbmq.Message("open", b"good" * (size // 4))] * 3


@pytest.mark.parametrize("kind", ["subscriber", "member", "reader", "worker"])
def test_filters_that_take_minutes_stop_nobody_else(start, tmp_path, kind):
    mq = start(broker=tenants_in(tmp_path, loud={}, quiet={}))
    loud, options = mq["loud"], {"group": "g"} if kind == "member" else {}
    loud.admin().create_log("t", ["t"])
    slow = getattr(loud, "subscriber" if options else kind)("t", where=SLOWEST, **options)
    pub = loud.publisher()
    for _ in range(50):
        try:
            pub.publish("t", b"", {"h": "a" * 60_000}, timeout=BRIEF)
        except TimeoutError:
            break
    for _ in range(20):
        assert mq["quiet"].still_serves()
    assert loud.still_serves()
    slow.close()
    pub.flush(WAIT)


@pytest.mark.parametrize("kind", ["subscriber", "reader", "worker"])
def test_a_filter_that_takes_many_turns_gives_the_right_answer(share, kind):
    acme = share(acme={})["acme"]
    acme.admin().create_log("t", ["t"])
    sub, pub = getattr(acme, kind)("t", where=SLOWEST), acme.publisher()
    for number, end in enumerate(["", "369", "x", "0"]):
        pub.publish("t", b"%d" % number, {"h": "a" * 3000 + end})
    assert [sub.receive(WAIT).data for _ in range(2)] == [b"1", b"3"]


def test_slow_filters_leave_the_lock_to_the_thread_that_answers_requests(
    listen, make_config, own, spawn
):
    """In a process of its own, the broker's worker keeps a core, and its other threads sleep."""
    mq = Separate(listen, make_config(), own, spawn)
    slow = mq.subscriber("t", where=SLOWEST)
    minutes = background(mq.publisher().publish_many, "t", [b""] * 2000, {"h": "a" * 60_000})
    for _ in range(50):
        with mq.admin() as admin:
            assert admin.stats()["messages_in"] < 2000
    slow.close()
    minutes.result(WAIT)
