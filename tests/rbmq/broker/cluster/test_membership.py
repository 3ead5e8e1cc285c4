"""Who may join, and who counts as running."""

import asyncio
import base64
import hashlib
import itertools
import json
import shutil
import time

import pytest

from rbmq.broker._cluster import membership as module
from rbmq.broker._cluster.identity import refuse_if_clustered
from rbmq.broker._cluster.membership import Member
from rbmq.broker._cluster.registry import Registry
from rocketbufs import ConfigError, NotAuthorized
from tests.support.members import ask_etcd, end_lease, eventually, files_in, keys_in, kill
from tests.support.proxy import Gateway

pytestmark = pytest.mark.asyncio


@pytest.fixture
def refuses(parts, etcd):
    """Asserts that a broker cannot join, and leaves no trace on disk or in etcd."""

    async def refuses(kind, words, folder, *address, **settings):
        before = keys_in(etcd, settings.get("name", parts.name)), files_in(parts.folder)
        with pytest.raises(kind, match=words):
            await parts.member(folder, *address, **settings)
        assert (keys_in(etcd, settings.get("name", parts.name)), files_in(parts.folder)) == before

    return refuses


async def test_a_broker_keeps_its_id_and_gets_a_new_session_each_time(parts):
    watcher, first = await parts.member("a"), await parts.member("b", "127.0.0.1:7001")
    session = first.session
    await first.begin_stopping()
    await watcher.registry.refresh()
    assert watcher.present[first.id].stopping
    await first.leave()
    await watcher.registry.refresh()
    assert (first.session, first.id in watcher.present) == (None, False)
    again = await parts.member("b", "127.0.0.1:7002")
    assert (first.is_new, again.is_new, again.id) == (True, False, first.id)
    assert again.session not in (None, session)
    assert again.members[again.id] == Member("127.0.0.1:7002")
    assert not again.present[again.id].stopping


async def test_brokers_that_start_together_found_one_cluster(parts):
    members = await asyncio.gather(*map(parts.member, "abc"))
    await members[0].registry.refresh()
    assert len({each.cluster_id for each in members}) == 1
    assert set(members[0].present) == {each.id for each in members}


async def test_a_check_changes_nothing(parts, etcd):
    await parts.membership("a").check()
    assert not keys_in(etcd, parts.name)
    assert not (parts.folder / "a").exists()


async def test_a_wrong_token_is_refused_and_etcd_never_has_the_right_one(parts, etcd, refuses):
    await parts.member("a")
    await refuses(NotAuthorized, "is not that of the cluster", "b", token_file=parts.file("guess"))
    await refuses(NotAuthorized, "has a token; set token_file", "b", token_file=None)
    stored = json.loads(keys_in(etcd, parts.name)[f"{parts.name}/token/hashes"][0])
    salt, (hashed,) = base64.b64decode(stored["salt"]), map(base64.b64decode, stored["hashes"])
    assert hashed == hashlib.scrypt(b"a secret", salt=salt, n=1 << 14, r=8, p=1, dklen=32)


async def test_a_token_is_replaced_by_way_of_a_file_with_both(parts, refuses):
    await (await parts.member("a")).leave()
    new = parts.file("new")
    await refuses(NotAuthorized, "not that of", "a", token_file=new)
    await (await parts.member("a", token_file=parts.file("new\r\na secret\r\n"))).leave()
    await parts.member("a", token_file=new)
    await refuses(NotAuthorized, "not that of", "b")


async def test_a_cluster_gets_its_first_token_as_the_error_says(parts, etcd, refuses):
    await (await parts.member("a", token_file=None)).leave()
    key = f"{parts.name}/token/hashes"
    await refuses(NotAuthorized, f"has no token.*delete {key}", "a")
    ask_etcd(etcd.address, "Txn", success=[{"request_delete_range": {"key": key.encode()}}])
    await parts.member("a")
    await refuses(NotAuthorized, "has a token", "b", token_file=None)


@pytest.mark.parametrize(
    ("text", "words"), [("", "is empty"), ("a\nb\nc", "more than two lines"), ("a\0", "printable")]
)
async def test_a_malformed_token_file_is_named(parts, refuses, text, words):
    path = parts.file(text)
    await refuses(ConfigError, f"cluster.token_file: {path}.*{words}", "a", token_file=path)


async def test_users_or_an_address_beyond_loopback_need_a_token(parts, refuses):
    await refuses(ConfigError, "other machines.*token_file", "a", "10.0.0.5:1", token_file=None)
    config = parts.config.replace(broker={"users": {"etl": {}}})
    await refuses(ConfigError, "has users.*token_file", "a", config=config, token_file=None)


@pytest.mark.parametrize("address", ["0.0.0.0:7420", "[::]:7420"])
async def test_a_wildcard_is_no_address_to_advertise(parts, refuses, address):
    await refuses(ConfigError, "cannot connect to.*--advertise", "a", address)
    await refuses(ConfigError, "cannot connect to.*--advertise", "a", advertise=address)
    member = await parts.member("a", address, advertise="broker.example")
    assert member.members[member.id].address == "broker.example:7420"


async def test_a_directory_belongs_to_one_cluster(parts, refuses):
    await (await parts.member("a")).leave()
    other = f"{parts.name}-2"
    await refuses(ConfigError, "has no cluster.*was emptied", "a", name=other)
    await parts.member("b", name=other)
    await refuses(
        ConfigError, f"belongs to the cluster '{parts.name}'.*is another", "a", name=other
    )
    with pytest.raises(ConfigError, match=f"belongs to the cluster '{parts.name}'.*--etcd"):
        refuse_if_clustered(parts.folder / "a")
    refuse_if_clustered(parts.folder / "c")


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "is damaged"), ('{"version":1}', "is damaged"), ('{"version":2}', "has version 2")],
)
async def test_an_identity_that_cannot_be_read_is_not_replaced(parts, refuses, text, words):
    (parts.folder / "a").mkdir()
    (parts.folder / "a" / "cluster.json").write_text(text)
    await refuses(ConfigError, f"cluster.json {words}", "a")


async def test_a_removed_broker_may_return_until_it_is_forgotten(parts, refuses, caplog):
    first, second = await parts.member("a"), await parts.member("b")
    await second.leave()
    await first.remove(second.id)
    second = await parts.member("b")
    assert second.members[second.id].removed
    await first.forget(second.id)
    await eventually(lambda: "has been removed from the cluster" in caplog.text)
    assert (second.session, list(first.members), list(first.present)) == (None, *[[first.id]] * 2)
    await second.leave()
    await refuses(ConfigError, "was removed from the cluster", "b")


async def test_an_emptied_disk_is_a_new_broker_that_replaces_the_old(parts):
    old = await parts.member("a")
    await old.leave()
    shutil.rmtree(parts.folder / "a")
    new = await parts.member("a")
    assert {id: each.removed for id, each in new.members.items()} == {old.id: True, new.id: False}


@pytest.mark.parametrize("step", range(4))
async def test_the_next_start_completes_a_join_that_was_cut_short(parts, monkeypatch, step):
    """Its steps are founding the cluster, writing the file, taking a lease and appearing."""
    steps = itertools.count()

    def cut_after(function):
        async def cut(*args, **fields):
            result = await function(*args, **fields)
            if "rbmq-token" not in args and next(steps) == step:
                raise InterruptedError
            return result

        return cut

    with monkeypatch.context() as patch:
        patch.setattr(Registry, "ask", cut_after(Registry.ask))
        patch.setattr(module, "in_thread", cut_after(module.in_thread))
        await (first := parts.membership("a")).check()
        with pytest.raises(InterruptedError):
            await first.join("127.0.0.1:7001")
    await first.leave()
    second = await parts.member("a", "127.0.0.1:7001")
    assert dict(second.members) == {second.id: Member("127.0.0.1:7001")}
    assert (second.id == first.id) == (step > 0)


async def test_a_broker_whose_lease_lapses_unseen_keeps_its_session(parts, etcd):
    member = await parts.member("a")
    member.present.on_change((changes := []).append)
    end_lease(etcd, member)
    await eventually(lambda: f"{parts.name}/alive/{member.id}" in keys_in(etcd, parts.name))
    await member.registry.refresh()
    assert (bool(member.session), changes) == (True, [])


async def test_a_broker_that_was_taken_for_dead_begins_a_new_session(parts, etcd, own):
    gateway = own(Gateway(etcd.address))
    witness, member = await parts.member("a"), await parts.member("b", etcd=gateway.address)
    lost, sessions = member.session, []
    member.present.on_change(lambda _: sessions.append(member.session))
    gateway.is_open = False
    member.registry._etcd.move_on()
    await witness.registry.refresh()
    end_lease(etcd, member)
    await eventually(lambda: member.id not in witness.present)
    gateway.is_open = True
    await eventually(lambda: len(sessions) == 2)
    assert sessions[0] is None
    assert sessions[1] not in (None, lost)


async def test_the_first_broker_back_finds_the_others_dead(parts, etcd):
    members = [await parts.member(folder) for folder in "ab"]
    for member in members:
        await kill(member)
    for member in members:
        end_lease(etcd, member)
    assert list((await parts.member("a")).present) == [members[0].id]


async def test_a_broker_yields_to_a_twin_that_came_while_it_was_cut_off(parts, etcd, own, caplog):
    gateway = own(Gateway(etcd.address))
    first = await parts.member("a", etcd=gateway.address)
    gateway.is_open = False
    first.registry._etcd.move_on()
    end_lease(etcd, first)
    twin = await parts.member("a")
    gateway.is_open = True
    await eventually(lambda: "another broker has taken the id" in caplog.text)
    assert (first.session, bool(twin.session)) == (None, True)
    await twin.leave()
    await eventually(lambda: first.session)


async def test_brokers_that_differ_in_their_largest_message_are_warned(parts, caplog):
    await parts.member("a")
    await parts.member("b")
    assert not caplog.text
    await parts.member("c", config=parts.config.replace(broker={"max_message_size": 1000}))
    assert "max_message_size is 1000 here and 67108864 on other brokers" in caplog.text


@pytest.mark.slow
async def test_a_broker_that_was_killed_waits_for_its_old_lease(parts):
    await kill(first := await parts.member("a"))
    second = await parts.member("a")
    assert (second.id, list(second.present)) == (first.id, [first.id])
    assert second.session


@pytest.mark.slow
async def test_two_brokers_share_neither_an_identity_nor_an_address(parts, refuses):
    first = await parts.member("a", "127.0.0.1:7001")
    shutil.copytree(parts.folder / "a", parts.folder / "copy")
    await refuses(ConfigError, f"the broker {first.id} is running already", "copy")
    await refuses(ConfigError, "advertises 127.0.0.1:7001 too", "b", "127.0.0.1:7001")
    assert first.session


@pytest.mark.slow
@pytest.mark.parametrize(("peer_timeout", "is_kept"), [(60, True), (1, False)])
async def test_a_busy_event_loop_costs_no_lease_but_a_stuck_one_does(
    parts, etcd, peer_timeout, is_kept
):
    member = await parts.member("a", config=parts.config.replace(peer_timeout=peer_timeout))
    time.sleep(3 * member.lease)
    assert (f"{parts.name}/alive/{member.id}" in keys_in(etcd, parts.name)) == is_kept
