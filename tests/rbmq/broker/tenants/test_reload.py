"""Reloading, client certificates, and tokens that are replaced."""

import datetime
import shutil
import signal
import socket
import ssl
import threading

import pytest

import rbmq
from tests.support.brokers import expect_numbered, numbered
from tests.support.certificates import Authority
from tests.support.nats import Err, Talker, connect
from tests.support.nats import pub as nats_pub
from tests.support.tenants import EVERYTHING, As, users_in
from tests.support.users import token
from tests.support.waiting import WAIT, background, until


@pytest.fixture
def mq(start, tmp_path):
    users = users_in(tmp_path, root={}, shop={}, thief={})
    return start(broker={"users": users, "logs": {"t": {"topics": ["t"]}}})


def certificate_of(address, ca):
    host, port = address.rsplit(":", 1)
    with socket.create_connection((host, port), WAIT) as plain:
        context = ssl.create_default_context(cafile=ca)
        with context.wrap_socket(plain, server_hostname=host) as secure:
            return secure.getpeercert()["serialNumber"]


@pytest.mark.tcp_only
def test_under_load_it_replaces_a_token_and_a_certificate_and_ends_only_the_revoked(
    start, authority, host, tmp_path
):
    tls = authority.issue(host)
    mq = start(tls=tls, broker={"users": users_in(tmp_path, shop={}, thief={})})
    sub, pub, talker = mq["shop"].subscriber("t"), mq["shop"].publisher(), mq["shop"].talker("u")
    thief, thiefs_talker = mq["thief"].subscriber("u"), mq["thief"].talker("u")
    stop, before = threading.Event(), certificate_of(mq.address, authority.ca)

    def flood():
        number = 0
        while not stop.is_set():
            pub.publish("t", numbered(number))
            number += 1
        pub.publish("t", b"")
        return number

    flooding = background(flood)
    expect_numbered(sub, range(500))
    renewed = authority.issue(host)
    for key in ("cert", "key"):
        shutil.copy(renewed[key], tls[key])
    (tmp_path / "thief.token").write_text(token("replaced"))
    reloading, received = background(mq.broker.reload), 500
    while data := sub.receive(WAIT).data:
        assert data == numbered(received)
        received += 1
        if reloading.done() and received % 500 == 0:
            stop.set()
    assert (reloading.result(), received) == (None, flooding.result(WAIT))
    assert certificate_of(mq.address, authority.ca) != before
    with pytest.raises(rbmq.NotAuthorized, match="no user with this token"):
        thief.receive(WAIT)
    assert thiefs_talker.until(None) == [Err("User Authentication Revoked")]
    with mq["replaced"].publisher() as newcomer:
        newcomer.publish("u", b"in")
    assert talker.read().payload == b"in"
    assert (sub.reconnects, pub.reconnects) == (0, 0)


def test_a_token_is_replaced_with_no_outage_and_its_user_keeps_its_consumers(mq, tmp_path):
    mq.reload(broker={"users": {"shop": {"admin": False}}})
    pub, old = mq["shop"].publisher(), mq["shop"].reader(consumer="c")
    pub.publish_many("t", [b"1", b"2"])
    old.commit(old.receive(WAIT))
    old.close()
    (tmp_path / "shop.token").write_text(f"{token('new')}\r\n\r\n{token('shop')}\r\n")
    mq.reload()
    successor = mq["new"].publisher()
    pub.close()
    (tmp_path / "shop.token").write_text(token("new"))
    mq.reload()
    assert mq["new"].reader(consumer="c").receive(WAIT).data == b"2"
    assert (pub.reconnects, successor.reconnects, successor.connected) == (0, 0, True)
    with pytest.raises(rbmq.NotAuthorized):
        mq["shop"].publisher()


BAD = {
    "toml": (lambda mq: mq.path.write_text(mq.path.read_text() + "oops"), "not valid TOML"),
    "no file": (lambda mq: mq.path.unlink(), "broker.toml"),
    "token": (lambda mq: (mq.folder / "shop.token").write_text("\n"), "token is empty"),
    "comment": (lambda mq: (mq.folder / "shop.token").write_text("# shop\nx"), "a comment"),
    "no users": ({"users": None}, "there are none"),
    "no token": (lambda mq: (mq.folder / "shop.token").unlink(), "cannot read"),
    "tenant": ({"users": {"shop": {"tenant": "acme"}}}, "no .broker.tenants.acme."),
    "pattern": ({"users": {"shop": {"publish": ["a..b"]}}}, "broker.users.shop"),
    "overlap": ({"logs": {"z": {"topics": ["t"]}}}, "overlaps"),
    "shards": ({"logs": {"t": {"shards": 2}}}, "has 1 shards"),
    "copies": ({"logs": {"t": {"copies": 2}}}, "no cluster"),
    "certificate": ({"users": {"shop": {"certificate": "shop.example"}}}, "no client_ca"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_changes_nothing(mq, fault):
    spoil, cause = BAD[fault]
    thief, before = mq["thief"].subscriber("t"), mq["root"].admin().logs()
    mq.settings["broker"]["users"].pop("thief")
    mq.settings["broker"]["logs"] = {"a": {"topics": ["a"]}} | mq.settings["broker"]["logs"]
    mq.write()
    with pytest.raises(rbmq.ConfigError, match=cause):
        mq.reload(broker=spoil) if isinstance(spoil, dict) else (spoil(mq), mq.broker.reload())
    assert mq["thief"].admin().logs() == before
    mq["shop"].publisher().publish("t", b"still")
    assert (thief.receive(WAIT).data, thief.reconnects) == (b"still", 0)


@pytest.mark.tcp_only
def test_nor_does_a_key_that_is_not_the_certificates(start, authority, host):
    mq = start(tls=authority.issue(host))
    before = certificate_of(mq.address, authority.ca)
    with pytest.raises(rbmq.ConfigError, match="is not the key"):
        mq.reload(tls={"cert": authority.issue(host)["cert"]})
    with pytest.raises(rbmq.ConfigError, match=r"cannot add \[tls] or take it away"):
        mq.reload(tls=None)
    assert certificate_of(mq.address, authority.ca) == before


def test_logs_are_created_and_changed(mq):
    mq.reload(broker={"logs": {"t": {"max_age": "1h"}, "u": {"topics": ["u"]}}})
    admin = mq["root"].admin()
    assert [(log["name"], log["max_age"]) for log in admin.logs()] == [("t", 3600), ("u", None)]
    with pytest.raises(rbmq.LogError, match="change it there and reload"):
        admin.update_log("u", max_age=5)
    mq.reload(broker={"logs": {"u": None}})
    admin.update_log("u", max_age=5)


def test_a_change_that_needs_a_restart_is_named(mq, caplog):
    mq.reload(broker={"max_connections": 5, "max_memory": "1GiB"}, peer_timeout=7)
    assert "broker.max_connections, peer_timeout takes effect only at a restart" in caplog.text
    assert mq.broker.stats()["max_memory"] == 1 << 30


def test_rights_change_under_clients_that_stay(mq):
    mq.reload(broker={"users": {"shop": {"publish": ["a"], "subscribe": ["a"]}}})
    shop, watcher = mq["shop"], mq["root"].subscriber(">")
    pub, sub, talker = shop.publisher(), shop.subscriber("a"), shop.talker("a")
    mq.reload(broker={"users": {"shop": {"publish": ["b"], "subscribe": ["a", "b"]}}})
    sub.subscribe("b")

    def may_publish():
        try:
            pub.publish("b", b"ours")
        except rbmq.NotAuthorized:
            return False
        return True

    until(may_publish)
    with pytest.raises(rbmq.NotAuthorized):
        pub.publish("a", b"")
    assert [each.receive(WAIT).data for each in (sub, watcher)] == [b"ours"] * 2
    (refusal,) = talker.sync(nats_pub("a"), nats_pub("b", b"theirs"))
    assert refusal.text.startswith("Permissions Violation")
    assert watcher.receive(WAIT).data == b"theirs"
    assert (pub.reconnects, sub.reconnects) == (0, 0)


def test_whoever_has_what_it_may_no_longer_have_is_put_out(mq):
    shop = mq["shop"]
    stays, talker, admin = shop.subscriber("a"), shop.talker("t"), shop.admin()
    losers = [shop.subscriber("a", "t"), shop.reader("t"), shop.worker("t")]
    mq.reload(broker={"users": {"shop": {"subscribe": ["a"], "admin": False}}})
    publisher = mq["root"].publisher()
    publisher.publish("t", b"secret")
    publisher.flush(WAIT)
    for loser in losers:
        with pytest.raises(rbmq.NotAuthorized):
            loser.receive(WAIT)
    publisher.publish("a", b"open")  # No sooner, since the first loser may still have that.
    assert talker.until(None) == []  # After an error it would not come back, as it may.
    with pytest.raises(rbmq.NotAuthorized):
        admin.stats()
    assert (stays.receive(WAIT).data, stays.reconnects) == (b"open", 0)


def test_so_is_a_nats_client_that_pulls(mq):
    talker, config = mq["shop"].talker("jobs"), {"durable_name": "p", "ack_policy": "explicit"}
    pull = nats_pub("$JS.API.CONSUMER.MSG.NEXT.t.p", b"1", "jobs")
    talker.ask("$JS.API.CONSUMER.DURABLE.CREATE.t.p", {"config": config})
    talker.send(nats_pub("t", b"open"), pull)
    assert talker.read().payload == b"open"
    mq.reload(broker={"users": {"shop": {"subscribe": ["jobs"]}}})
    with mq["root"].publisher() as pub:
        pub.publish("t", b"secret")
    assert talker.send(pull).read().headers.startswith(b"NATS/1.0 403")


def test_and_a_former_admin_that_has_another_users_consumer_or_group(mq):
    for kind, name in [("reader", {"consumer": "c"}), ("worker", {})]:
        getattr(mq["shop"], kind)(**name).close()
    losers = mq["thief"].reader(consumer="c"), mq["thief"].worker()
    stays = mq["thief"].worker(group="own")
    mq.reload(broker={"users": {"thief": {"admin": False}}})
    mq["shop"].publisher().publish("t", b"")
    for loser in losers:
        with pytest.raises(rbmq.NotAuthorized):
            loser.receive(WAIT)
    assert (stays.receive(WAIT).data, stays.reconnects) == (b"", 0)


def test_no_admin_can_make_the_config_wrong(mq):
    admin = mq["thief"].admin()
    admin.delete_log("t")
    with pytest.raises(rbmq.LogError, match="overlaps"):
        admin.create_log("mine", ["t"])
    with pytest.raises(rbmq.LogError, match="config declares the log 't', with 1 shards"):
        admin.create_log("t", ["t"], shards=2)
    mq.reload()
    assert [log["name"] for log in admin.logs()] == ["t"]


def test_a_log_that_cannot_be_made_keeps_nobody_in(mq):
    thief = mq["thief"].subscriber("t")
    (mq.folder / "data/logs/u").write_text("in the way")
    with pytest.raises(rbmq.LogError, match="all is reloaded but the logs from 'u' on"):
        mq.reload(broker={"users": {"thief": None}, "logs": {"u": {"topics": ["u"]}}})
    with pytest.raises(rbmq.NotAuthorized):
        thief.receive(WAIT)


def test_a_revoked_subscriber_holds_nobody_back(mq):
    mq["thief"].subscriber("u")
    pub = mq["shop"].publisher()
    flooding = background(pub.publish_many, "u", [bytes(1000)] * 2000)
    until(lambda: any(each["held_by"] for each in mq.broker.stats()["publishers"]))
    mq.reload(broker={"resume_within": 600, "users": {"thief": None}})
    flooding.result(WAIT)
    pub.flush(WAIT)


def test_a_user_that_moves_to_a_tenant_leaves_all_of_its_last_behind(mq):
    sub, pub = mq["shop"].subscriber("u"), mq["shop"].publisher()
    watcher = mq["root"].subscriber("u")
    mq.reload(broker={"tenants": {"acme": {}}, "users": {"shop": {"tenant": "acme"}}})
    until(lambda: sub.reconnects and pub.reconnects)
    pub.publish("u", b"acme's")
    pub.flush(WAIT)
    mq["root"].publisher().publish("u", b"root's")
    assert [each.receive(WAIT).data for each in (sub, watcher)] == [b"acme's", b"root's"]


def test_sighup(make_cluster, tmp_path):
    cluster = make_cluster(2, broker={"users": users_in(tmp_path, shop={})})
    first = cluster.brokers[0]
    first.settings["broker"] |= {
        "users": users_in(tmp_path, shop={}, new={}),
        "logs": {"t": {"topics": ["t"], "copies": 2}},
    }
    first.write_config().write_text("oops")
    first.send(signal.SIGHUP)
    first._await(b"not reloaded: ")
    first.write_config()
    first.send(signal.SIGHUP)
    first._await(b"\nreloaded")
    admin = As("new", first.address, cluster.config, cluster._own).admin()
    assert [log["name"] for log in admin.logs()] == ["t"]


@pytest.mark.tcp_only
class TestCertificates:
    @pytest.fixture
    def issuer(self, tmp_path):
        (tmp_path / "issuer").mkdir()
        return Authority(tmp_path / "issuer")

    @pytest.fixture
    def settings(self, authority, host, issuer, tmp_path):
        users = users_in(tmp_path, root={}) | {
            name: EVERYTHING | {"certificate": certificate}
            for name, certificate in [("shop", "Shop.example"), ("job", "job@example.org")]
        }
        tls = authority.issue(host) | {"client_ca": issuer.ca}
        return {"tls": tls, "broker": {"users": users}}

    @pytest.fixture
    def mq(self, start, settings):
        return start(**settings)

    @pytest.fixture
    def holding(self, authority, own):
        def holding(mq, issued, user=None):
            config = rbmq.Config(tls=issued | {"ca": authority.ca})
            return As(user, mq.address, config, own)

        return holding

    def test_a_name_in_it_is_the_user(self, mq, issuer, holding):
        holding(mq, issuer.issue("other.example", "shop.example")).subscriber("t")
        holding(mq, issuer.issue("job@example.org")).subscriber("t")
        holding(mq, issuer.issue("10.0.0.1", common_name="shop.example")).subscriber("t")
        holding(mq, issuer.issue("shop.example"), "root").subscriber("t")
        users = [each["user"] for each in mq.broker.stats()["subscribers"]]
        assert users == ["shop", "job", "shop", "root"]

    def test_what_is_wrong_with_one_is_said(self, mq, issuer, authority, holding):
        long_ago = datetime.datetime(2020, 1, 1)
        for issued, cause in [
            (authority.issue("shop.example"), "its certificate fails"),
            (issuer.issue("shop.example", not_after=long_ago), "has expired"),
            (issuer.issue("nobody.example"), "no user for the names .* 'nobody.example'"),
            (issuer.issue("x.example", common_name="shop.example"), "no user for the names"),
            (issuer.issue("shop.example", "job@example.org"), "more than one user"),
            ({}, "set cert and key"),
        ]:
            with pytest.raises(rbmq.NotAuthorized, match=cause):
                holding(mq, issued).publisher()
        assert holding(mq, authority.issue("shop.example"), "root").still_serves()

    def test_a_nats_client_pulls_with_one(self, mq, issuer, authority, own):
        context, issued = (
            ssl.create_default_context(cafile=authority.ca),
            issuer.issue("shop.example"),
        )
        context.load_cert_chain(issued["cert"], issued["key"])
        talker = own(Talker(mq.broker.nats_address, context))
        assert talker.sync(connect(), "SUB jobs 1") == []
        talker.ask("$JS.API.STREAM.CREATE.t", {})
        config = {"durable_name": "p", "ack_policy": "explicit"}
        talker.ask("$JS.API.CONSUMER.DURABLE.CREATE.t.p", {"config": config})
        talker.send(nats_pub("t", b"job"), nats_pub("$JS.API.CONSUMER.MSG.NEXT.t.p", b"1", "jobs"))
        assert talker.read().payload == b"job"

    def test_an_authority_that_is_taken_out_takes_its_clients_along(
        self, mq, issuer, authority, holding, tmp_path
    ):
        both = tmp_path / "both.pem"
        both.write_bytes(issuer.signer.cert_pem.bytes() + authority.signer.cert_pem.bytes())
        mq.reload(tls={"client_ca": str(both)})
        old, new = (
            holding(mq, by.issue("shop.example")).subscriber("t") for by in (issuer, authority)
        )
        mq.reload(tls={"client_ca": authority.ca})
        with pytest.raises(rbmq.NotAuthorized, match="its certificate fails"):
            old.receive(WAIT)
        mq["root"].publisher().publish("t", b"")
        assert (new.receive(WAIT).data, new.reconnects) == (b"", 0)

    def test_a_client_cannot_vouch_for_itself(self, mq, monkeypatch):
        made = rbmq.Publisher._make_session

        def claim(client, *arguments):
            made(client, *arguments)
            client._hello.certified = ("shop.example",)

        monkeypatch.setattr(rbmq.Publisher, "_make_session", claim)
        with pytest.raises(rbmq.NotAuthorized, match="has no token"):
            mq[None].publisher()

    def test_a_cluster_passes_its_holder_on(self, make_cluster, settings, issuer, holding):
        cluster = make_cluster(2, in_process=True, **settings)
        places = [holding(each, issuer.issue("shop.example")) for each in cluster.brokers]
        places[0].admin().create_log("t", ["t"], copies=1)
        for number, place in enumerate(places):
            place.publisher().publish("t", b"%d" % number)
            with place.worker() as worker, worker.receive(WAIT) as job:
                assert job.data == b"%d" % number
