"""A rate holds a tenant back. Past any other limit it gets an error that names the limit."""

import re
import time

import pytest

import rbmq
from tests.support.brokers import expect_numbered, numbered, publish_numbered
from tests.support.monitoring import get, promtool, scrape
from tests.support.nats import Err, connect
from tests.support.nats import pub as nats_pub
from tests.support.snippets import ROOT
from tests.support.tenants import tenants_in
from tests.support.waiting import BRIEF, WAIT, background, until

RATE, COUNT = "200kB/s", 100
# Half a second's worth, less what a rate may save up and go ahead by.
LEAST_TIME = 0.4


def is_flushed(pub):
    try:
        pub.flush(WAIT)
    except rbmq.LogError:
        return False
    return True


def takes_its_time(work):
    start = time.monotonic()
    work()
    return time.monotonic() - start > LEAST_TIME


@pytest.mark.parametrize("limit", ["publish_rate", "deliver_rate"])
def test_a_rate_holds_publishers_back_and_loses_nothing(share, limit):
    acme = share(acme={limit: RATE})["acme"]
    sub, pubs = acme.subscriber("t"), [acme.publisher() for _ in range(2)]

    def work():
        for half, pub in enumerate(pubs):
            publish_numbered(pub, range(half * COUNT // 2, (half + 1) * COUNT // 2))
        got = sorted(sub.receive(WAIT).data for _ in range(COUNT))
        assert got == sorted(map(numbered, range(COUNT)))

    assert takes_its_time(work)


def test_it_holds_nats_clients_too(share):
    acme = share(acme={"publish_rate": RATE})["acme"]
    sub, talker = acme.subscriber("t"), acme.talker()

    def work():
        background(talker.send, *(nats_pub("t", numbered(n)) for n in range(COUNT)))
        expect_numbered(sub, range(COUNT))

    assert takes_its_time(work)


@pytest.mark.parametrize("kind", ["reader", "worker"])
def test_deliver_rate_covers_what_is_read_from_logs(share, kind):
    acme = share(acme={"deliver_rate": RATE})["acme"]
    acme.admin().create_log("t", ["t"])
    with acme.publisher() as pub:
        publish_numbered(pub, range(COUNT))
    assert takes_its_time(lambda: expect_numbered(getattr(acme, kind)(), range(COUNT)))


def test_deliver_rate_counts_each_receiver_from_the_start(share):
    acme = share(acme={"deliver_rate": "1MB/s"})["acme"]
    subs, pub = [acme.subscriber("t") for _ in range(20)], acme.publisher()

    def work():
        pub.publish_many("t", [numbered(n) for n in range(26)])
        pub.flush(WAIT)

    assert takes_its_time(work)
    expect_numbered(subs[-1], range(26))


def test_a_tenant_that_is_held_holds_no_other_and_a_reload_frees_it(share):
    mq = share(acme={"publish_rate": "1KiB/s"}, zeta={})
    sub, pub = mq["acme"].subscriber("t"), mq["acme"].publisher()
    publish_numbered(pub, range(50))
    with pytest.raises(TimeoutError):
        pub.flush(BRIEF)
    assert mq["zeta"].still_serves()
    mq.reload(broker={"tenants": {"acme": {"publish_rate": "1GB/s"}}})
    expect_numbered(sub, range(50))


def test_max_connections(share):
    mq = share(acme={"max_connections": 2}, zeta={})
    acme = mq["acme"]
    pub, _ = acme.publisher(), acme.talker()
    with pytest.raises(rbmq.ConnectionLost, match=r"max_connections under \[broker.tenants.acme]"):
        acme.subscriber("t", timeout=0)
    refusal = acme.stranger().send(connect(auth_token=acme.token)).read()
    assert refusal.text.startswith("maximum connections exceeded: the tenant has 2")
    assert mq["zeta"].still_serves()
    with acme.admin() as admin:
        assert admin.stats()["refused"]["max_connections"] == 2
    assert mq["zeta"].admin().stats()["refused"]["max_connections"] == 0
    pub.close()
    assert acme.subscriber("t").connected


def test_max_disk(start, tmp_path):
    keys = tenants_in(tmp_path, acme={"max_disk": "256KiB"}, zeta={})
    mq = start(broker=keys | {"metrics": "127.0.0.1:0"})
    admins = {name: mq[name].admin() for name in ("acme", "zeta")}
    for admin in admins.values():
        admin.create_log("t", ["t"])
    admins["acme"].create_log("old", ["old"])
    pub = mq["acme"].publisher()
    publish_numbered(pub, range(220), "old")
    pub.flush(WAIT)
    publish_numbered(pub, range(50))
    with pytest.raises(
        rbmq.LogError, match=r"262144 bytes.* max_disk under \[broker.tenants.acme]"
    ):
        pub.flush(WAIT)
    assert mq.tenant("acme")["disk"] <= 256 << 10
    assert get(mq.broker.metrics_address, "/healthz")[0] == 200
    with mq["zeta"].publisher() as other:
        publish_numbered(other, range(500))
    admins["acme"].delete_log("old")
    expect_numbered(mq["acme"].reader(), range(50))


def test_a_log_whose_max_size_is_just_below_max_disk_goes_on(share):
    acme = share(acme={"max_disk": "1100KiB"})["acme"]
    acme.admin().create_log("t", ["t"], max_size="1MiB")
    pub = acme.publisher()
    for _ in range(10):
        pub.publish("t", bytes(400_000))
        until(lambda: is_flushed(pub))
    assert acme.entry()["next_offset"] == 10


@pytest.mark.parametrize("in_cluster", [False, True])
def test_staged_rows_have_an_allowance_of_their_tenants(share, share_cluster, in_cluster):
    limits = {"acme": {"max_disk": "64KiB"}, "zeta": {}}
    if in_cluster:
        places = {user: each[0] for user, each in share_cluster(3, **limits)[1].items()}
    else:
        places = share(**limits)
    for name in limits:
        places[name].admin().create_log("t", ["t"])
    with pytest.raises(
        rbmq.LogError, match=r"smaller, or raise max_disk under \[broker.tenants.ac"
    ):
        places["acme"].commit(0, places["acme"].stage([bytes(1000)] * 100))
    places["zeta"].commit(0, places["zeta"].stage([bytes(1000)] * 100))
    assert places["zeta"].entry()["next_offset"] == 100


def test_they_still_count_for_it_after_a_restart(share):
    mq = share(acme={"max_disk": "64KiB"})
    mq["acme"].stage([bytes(1000)] * 40)
    mq.restart()
    with pytest.raises(rbmq.LogError, match="max_disk"):
        mq["acme"].stage([bytes(1000)] * 40)


@pytest.mark.parametrize("broker", [0, 1])
def test_max_disk_in_a_cluster_moves_no_leader(share_cluster, broker):
    cluster, places = share_cluster(acme={"max_disk": "64KiB"})
    acme, root = places["acme"][broker], places["root"][0].admin()
    acme.admin().create_log("t", ["t"], copies=2)
    pub = acme.publisher()
    publish_numbered(pub, range(100))
    with pytest.raises(rbmq.LogError, match="max_disk"):
        pub.flush(WAIT)
    assert [shard["epoch"] for shard in root.cluster()["shards"]] == [1]
    for each in cluster.brokers:
        each.settings["broker"]["tenants"] = {"acme": {"max_disk": "1MiB"}}
        each.broker.reload(each.write_config())
    expect_numbered(acme.reader(), range(100))
    until(lambda: is_flushed(pub))


def test_max_memory_refuses_connections_subscriptions_and_large_messages(share):
    mq = share(acme={"max_memory": "1MiB"}, zeta={})
    acme, cause = mq["acme"], r"1 MiB of memory.* max_memory under \[broker.tenants.acme]"
    pub, sub = acme.publisher(), acme.subscriber("t")
    with pytest.raises(rbmq.MessageTooLarge, match="limit of 262144"):
        pub.publish("t", bytes(262145))
    pub.publish("t", bytes(262144))
    assert len(sub.receive(WAIT).data) == 262144
    with pytest.raises(ValueError, match=cause):
        [sub.subscribe(f"topic.{n}") for n in range(2000)]
    with pytest.raises(rbmq.ConnectionLost, match=cause):
        [acme.publisher(timeout=0) for _ in range(40)]
    assert mq.tenant("acme")["memory"] <= 1 << 20
    assert mq["zeta"].still_serves()
    pub.publish("t", b"still")
    assert sub.receive(WAIT).data == b"still"


def test_a_tenant_that_is_full_of_clients_still_gets_its_jobs_and_messages(share):
    acme = share(acme={"max_memory": "2MiB"})["acme"]
    acme.admin().create_log("t", ["t"])
    pub, worker, member = acme.publisher(), acme.worker(), acme.subscriber("u", group="g")
    with pytest.raises(rbmq.ConnectionLost, match="max_memory"):
        [acme.publisher(timeout=0) for _ in range(80)]
    pub.publish_batch([("t", b"job"), ("u", bytes(20_000))])
    assert (worker.receive(WAIT).data, member.receive(WAIT).data) == (b"job", bytes(20_000))


def takes(pub, size):
    try:
        pub.publish("t", bytes(size))
    except rbmq.MessageTooLarge as error:
        assert "raise max_memory" in str(error)  # noqa: PT017
        return False
    return True


def test_the_largest_message_follows_a_reload_at_every_broker(share_cluster):
    cluster, places = share_cluster(acme={"max_memory": "4MiB"})
    near, far = places["acme"]
    pub, sub, size = near.publisher(), far.subscriber("t"), 2 << 20
    assert not takes(pub, size)

    def reload(max_memory):
        for each in reversed(cluster.brokers):
            each.settings["broker"]["tenants"] = {"acme": {"max_memory": max_memory}}
            each.broker.reload(each.write_config())

    reload("64MiB")
    far.subscriber("other")  # By the answer, the near broker has all the far one's news.
    until(lambda: takes(pub, size))
    assert len(sub.receive(WAIT).data) == size
    reload("4MiB")
    until(lambda: pub._max_message_size < size)
    assert (takes(pub, size), pub.reconnects) == (False, 0)


def test_a_nats_client_is_told_its_tenants_limits(share):
    acme = share(acme={"max_memory": "1MiB"})["acme"]
    talker = acme.stranger()
    (info,) = talker.sync(connect(auth_token=acme.token, protocol=1))
    assert info["max_payload"] == 262144
    heard = talker.sync(*(f"SUB t.{n} {n}" for n in range(1000)))
    assert set(heard) == {Err("maximum subscriptions exceeded")}


def test_a_nats_subscription_that_ends_in_a_shortage_still_gets_what_it_had(share):
    acme = share(acme={"max_memory": "64MiB"})["acme"]
    talker, pub = acme.talker("t", "t", "t", "t", protocol=0), acme.publisher()
    pub.publish("t", bytes(15 << 20))
    until(lambda: any(each["messages"] for each in acme.admin().stats()["subscribers"]))
    talker.send(*(f"UNSUB {sid}" for sid in range(1, 5)))
    assert [len(talker.read().payload) for _ in range(4)] == [15 << 20] * 4
    pub.publish("t", b"")
    pub.flush(WAIT)
    assert talker.sync() == []


def test_what_a_tenant_is_charged_goes_with_its_clients(share):
    mq = share(acme={})
    acme = mq["acme"]
    talker, pub = acme.talker("t", "t g"), acme.publisher()
    subs = [acme.subscriber("t", where="n IS NULL", on_slow=how) for how in ("block", "drop")]
    subs.append(acme.subscriber("t", group="h"))
    for size, urgent in [(10, False), (200_000, False), (10, True)]:
        pub.publish("t", bytes(size), urgent=urgent)
        assert [len(sub.receive(WAIT).data) for sub in subs] == [size] * 3
        assert [len(talker.read().payload) for _ in range(2)] == [size] * 2
    assert mq.tenant("acme")["memory"] > 0
    for client in (talker, pub, *subs):
        client.close()
    until(lambda: (mq.tenant("acme")["memory"], mq.tenant("acme")["connections"]) == (0, 0))


def test_tenants_in_the_metrics(start, tmp_path):
    keys = tenants_in(tmp_path, acme={"publish_rate": "1MB/s"}, zeta={})
    mq = start(broker=keys | {"metrics": "127.0.0.1:0"})
    subs = [mq[name].subscriber("t", name="same") for name in ("acme", "zeta")]
    mq["acme"].publisher().publish("t", b"four")
    assert subs[0].receive(WAIT)
    series = scrape(mq.broker.metrics_address)
    assert series["rbmq_tenant_bytes_in_total"] == {("acme",): 4, ("zeta",): 0, ("default",): 0}
    assert series["rbmq_tenant_connections"][("acme",)] == 2
    assert series["rbmq_tenant_limit"] == {("publish_rate", "acme"): 1e6}
    assert set(series["rbmq_subscriber_backlog_bytes"]) == {("acme:same",), ("zeta:same",)}
    assert series["rbmq_memory_bytes"][()] == sum(series["rbmq_tenant_memory_bytes"].values())
    documented = re.findall(r"\brbmq_tenant_\w+", (ROOT / "docs/monitoring.md").read_text())
    assert set(documented) == {name for name in series if name.startswith("rbmq_tenant_")}
    promtool("metrics", text=get(mq.broker.metrics_address, "/metrics")[1])


@pytest.mark.parametrize(
    ("text", "rate"),
    [("50MiB/s", 50 << 20), ("50 MB / s", 50_000_000), ("1.5GiB", 3 << 29), (4096, 4096)],
)
def test_a_rate_as_people_type_it(text, rate):
    config = rbmq.Config(broker={"tenants": {"a": {"publish_rate": text}}})
    assert dict(config.broker.tenants)["a"].publish_rate == rate


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tenants": {"a": {"publish_rate": "50Mb/s"}}}, "may mean bits"),
        ({"tenants": {"a": {"publish_rate": "50Mbps"}}}, "may mean bits"),
        ({"tenants": {"a": {"publish_rate": "50MiB/min"}}}, 'a rate such as "50MiB/s"'),
        ({"tenants": {"a": {"max_memory": 512}}}, "must be from 1MiB"),
        ({"tenants": {"a:b": {}}}, "cannot name one"),
        ({"tenants": {"default": {}}}, "cannot name one"),
        ({"tenants": {"acme": {}}, "users": {"u": {"tenant": "acne"}}}, "did you mean 'acme'"),
        ({"logs": {"acme:t": {"topics": "t"}}}, r"there is no \[broker.tenants.acme]"),
    ],
)
def test_bad_settings_name_their_cause(keys, cause):
    with pytest.raises(rbmq.ConfigError, match=cause):
        rbmq.Broker("127.0.0.1:0", config=rbmq.Config(broker=keys))
