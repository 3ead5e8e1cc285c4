"""The mirror of etcd, and transactions."""

import asyncio
import contextlib
import shutil
import signal
import sys

import grpc
import msgspec
import pytest
from aetcd import rpc

from examples.local_cluster import Etcd, free_ports
from rbmq.broker._cluster.registry import MOST_CHANGES, Registry
from rocketbufs import ConfigError, ConnectionLost, NotAuthorized
from tests.support.certificates import Authority
from tests.support.constants import set_constants
from tests.support.members import ask_etcd, eventually, keys_in, revoke
from tests.support.proxy import Gateway
from tests.support.waiting import WAIT

pytestmark = pytest.mark.asyncio


class Count(msgspec.Struct, frozen=True):
    value: int


async def counts_in(parts, **settings):
    registry = await parts.registry(**settings)
    return registry, registry.table("counts/", Count)


def put_directly(address, key, value=b""):
    put = {"request_put": {"key": key.encode(), "value": value}}
    return ask_etcd(address, "Txn", success=[put]).header.revision


async def insist(registry, *changes):
    async with asyncio.timeout(WAIT):
        while True:
            with contextlib.suppress(ConnectionLost):
                return await registry.swap([], changes)


async def test_a_swap_is_in_the_mirror_when_it_returns_and_reaches_the_others(parts):
    (registry, counts), (_, theirs) = await counts_in(parts), await counts_in(parts)
    heard = []
    theirs.on_change(lambda key: heard.append((key, dict(theirs))))
    both = {"a": Count(1), "b": Count(2)}
    assert await registry.swap(
        [counts.unchanged("a")], [counts.put(*each) for each in both.items()]
    )
    assert dict(counts) == dict(registry.table("counts/", Count)) == both
    assert await registry.swap([counts.unchanged("a")], [counts.delete("a")])
    await eventually(lambda: len(heard) == 3)
    assert heard == [("a", both), ("b", both), ("a", {"b": Count(2)})]


async def test_those_who_lose_a_swap_see_why_and_no_update_is_lost(parts):
    async def add(registry, counts):
        for _ in range(10):
            while True:
                seen, value = counts.unchanged("n"), counts.get("n", Count(0)).value
                if await registry.swap([seen], [counts.put("n", Count(value + 1))]):
                    break
                assert counts.unchanged("n") != seen

    mirrors = [await counts_in(parts) for _ in range(3)]
    await asyncio.gather(*(add(*each) for each in mirrors))
    for registry, counts in mirrors:
        await registry.refresh()
        assert counts["n"] == Count(30)


@pytest.fixture
def slow_watches(monkeypatch):
    """Changes reach each mirror a tenth of a second late."""
    hear = Registry._hear

    def hear_later(registry, events):
        asyncio.get_running_loop().call_later(0.1, hear, registry, events)

    monkeypatch.setattr(Registry, "_hear", hear_later)


@pytest.mark.usefixtures("slow_watches")
async def test_refresh_waits_for_changes_and_for_leases_that_have_ended(parts, etcd):
    (writer, written), (reader, counts) = await counts_in(parts), await counts_in(parts)
    lease = (await writer.ask("LeaseGrant", TTL=600)).ID
    putting = asyncio.create_task(writer.swap([], [written.put("a", Count(1), lease)]))
    await eventually(lambda: keys_in(etcd, parts.name))
    await reader.refresh()
    assert "a" in counts
    await putting
    revoke(etcd, lease)
    await reader.refresh()
    assert "a" not in counts


async def test_the_keys_of_others_neither_show_nor_hold_it_up(parts, etcd):
    registry, counts = await counts_in(parts)
    revision = put_directly(etcd.address, f"{parts.name}-2/counts/a", b'{"value":1}')
    await registry.reach(revision)
    assert registry.revision >= revision
    assert not counts


async def test_a_load_takes_many_pages(parts, monkeypatch):
    set_constants(monkeypatch, {"rbmq.broker._cluster.registry._PAGE": 7})
    registry, counts = await counts_in(parts)
    changes = [counts.put(str(number), Count(number)) for number in range(MOST_CHANGES + 1)]
    with pytest.raises(ValueError, match="at most 127"):
        await registry.swap([], changes)
    await registry.swap([counts.unchanged(str(n)) for n in range(MOST_CHANGES)], changes[1:])
    _, loaded = await counts_in(parts)
    assert len(loaded) == MOST_CHANGES
    assert dict(loaded) == dict(counts)


async def test_a_malformed_value_and_a_failing_callback_are_logged_and_passed_over(
    parts, etcd, caplog
):
    registry, counts = await counts_in(parts)
    heard = []
    counts.on_change(lambda key: 1 / 0)
    counts.on_change(heard.append)
    put_directly(etcd.address, f"{parts.name}/counts/a", b"\xff")
    await registry.swap([], [counts.put("b", Count(1))])
    assert (heard, list(counts)) == (["a", "b"], ["b"])
    assert "which is malformed" in caplog.text
    assert "ZeroDivisionError" in caplog.text


async def test_after_a_break_it_hears_the_difference_though_history_is_compacted(parts, etcd, own):
    gateway = own(Gateway(etcd.address))
    writer, written = await counts_in(parts)
    await writer.swap([], [written.put(key, Count(0)) for key in ("kept", "changed", "gone")])
    registry, counts = await counts_in(parts, etcd=gateway.address)
    counts.on_change((heard := []).append)
    gateway.go_down()
    await eventually(lambda: not registry.is_reachable)
    await writer.swap([], [written.put("changed", Count(1)), written.delete("gone")])
    await writer.swap([], [written.put("new", Count(2))])
    with grpc.insecure_channel(etcd.address) as channel:
        compact = rpc.KVStub(channel).Compact
        compact(rpc.CompactionRequest(revision=writer.revision), timeout=WAIT)
    assert len(counts) == 3
    gateway.is_open = True
    await eventually(lambda: registry.is_reachable)
    assert (sorted(heard), dict(counts)) == (["changed", "gone", "new"], dict(written))


async def test_it_passes_over_an_address_where_nothing_listens(parts, etcd):
    registry = await parts.registry(etcd=f"127.0.0.1:{free_ports('127.0.0.1')[0]},{etcd.address}")
    await registry.refresh()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_member_of_etcd_that_dies_or_falls_silent_costs_no_session(parts, tmp_path, number):
    servers = [parts.enter_context(Etcd(tmp_path / f"etcd-{n}")) for n in range(3)]
    everyone = ",".join(each.options["initial-cluster"] for each in servers)
    for server in servers:
        server.options["initial-cluster"] = everyone
        server.start(wait=False)
    addresses = [server.await_ready().address for server in servers]
    first = await parts.member("a", etcd=addresses)
    second = await parts.member("b", etcd=addresses[1:])
    session = first.session
    servers[0].send(number)
    counts = second.registry.table("counts/", Count)
    await insist(second.registry, counts.put("a", Count(1)))
    await eventually(lambda: "a" in first.registry.table("counts/", Count))
    await asyncio.sleep(2 * first.lease)
    await first.registry.refresh()
    assert first.session == session


@pytest.mark.slow
@pytest.mark.parametrize("is_paused", [False, True], ids=["killed", "paused"])
async def test_while_etcd_is_away_the_mirror_stands_and_then_nobody_looks_dead(
    parts, own_etcd, is_paused
):
    first = await parts.member("a", etcd=own_etcd.address)
    second = await parts.member("b", etcd=own_etcd.address)
    second.present.on_change((changes := []).append)
    own_etcd.send(signal.SIGSTOP) if is_paused else own_etcd.kill()
    await eventually(lambda: not second.registry.is_reachable)
    with pytest.raises(ConnectionLost, match=f"cannot reach etcd at {own_etcd.address}"):
        await second.remove(first.id)
    await asyncio.sleep(2 * first.lease)
    own_etcd.send(signal.SIGCONT) if is_paused else await asyncio.to_thread(own_etcd.start)
    await asyncio.sleep(2 * first.lease)
    await second.registry.refresh()
    assert (changes, len(second.present)) == ([], 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_restored", [False, True], ids=["emptied", "restored"])
async def test_an_etcd_that_has_lost_its_keys_is_not_followed(parts, own_etcd, is_restored, caplog):
    member = await parts.member("a", etcd=own_etcd.address)
    counts = member.registry.table("counts/", Count)
    old = shutil.copytree(own_etcd.data_dir, own_etcd.folder / "old")
    await member.registry.swap([], [counts.put("a", Count(1))])
    own_etcd.kill()
    shutil.rmtree(own_etcd.data_dir)
    if is_restored:
        old.rename(own_etcd.data_dir)
    await asyncio.to_thread(own_etcd.start)
    await eventually(lambda: "etcd has lost what it knew" in caplog.text)
    with pytest.raises(ConnectionLost, match="emptied, or restored"):
        await member.registry.swap([], [counts.put("b", Count(1))])
    assert dict(counts) == {"a": Count(1)}
    assert not [key for key in keys_in(own_etcd, parts.name) if "counts" in key]


async def test_keys_that_are_deleted_behind_its_back_are_not_followed(parts, etcd, caplog):
    member = await parts.member("a")
    everything = {"key": f"{parts.name}/".encode(), "range_end": f"{parts.name}0".encode()}
    ask_etcd(etcd.address, "Txn", success=[{"request_delete_range": everything}])
    with pytest.raises(ConnectionLost, match="emptied"):
        await member.remove(member.id)
    assert member.id in member.members
    assert not keys_in(etcd, parts.name)


@pytest.mark.slow
async def test_etcd_may_ask_for_tls_and_a_certificate(parts, tmp_path, authority):
    server, client = authority.issue("127.0.0.1"), authority.issue("broker")
    options = {"cert-file": server["cert"], "key-file": server["key"]}
    options |= {"trusted-ca-file": authority.ca, "client-cert-auth": "true"}
    address = parts.enter_context(Etcd(tmp_path / "etcd", options=options)).start().address
    mine = {"etcd_ca": authority.ca, "etcd_cert": client["cert"], "etcd_key": client["key"]}
    assert (await parts.member("a", etcd=address, **mine)).session
    stranger = Authority(tmp_path).ca
    for wrong in ({}, {"etcd_ca": authority.ca}, mine | {"etcd_ca": stranger}):
        with pytest.raises(ConnectionLost, match=f"cannot reach etcd at {address}.*TLS files"):
            await parts.registry(etcd=address, **wrong)


@pytest.mark.slow
async def test_etcd_may_ask_for_a_password_and_grant_only_the_prefix(parts, own_etcd):
    account = {"etcd": own_etcd.address, "etcd_user": "rbmq"}
    right = account | {"etcd_password_file": parts.file("pass word\n")}
    with pytest.raises(ConfigError, match="has no users"):
        await parts.registry(**right)
    with grpc.insecure_channel(own_etcd.address) as channel:
        auth, name = rpc.AuthStub(channel), parts.name
        for user in ("root", "rbmq"):
            auth.UserAdd(rpc.AuthUserAddRequest(name=user, password="pass word"))
            auth.RoleAdd(rpc.AuthRoleAddRequest(name=user))
            auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user=user, role=user))
        keys = {
            "permType": "READWRITE",
            "key": f"{name}/".encode(),
            "range_end": f"{name}0".encode(),
        }
        auth.RoleGrantPermission(rpc.AuthRoleGrantPermissionRequest(name="rbmq", perm=keys))
        auth.AuthEnable(rpc.AuthEnableRequest())
    member = await parts.member("a", **right)
    session = member.session
    wrong_password = account | {"etcd_password_file": parts.file("guess")}
    for wrong in ({"etcd": own_etcd.address}, wrong_password, right | {"name": "another"}):
        with pytest.raises(NotAuthorized, match=r"refuses this broker.*etcd_password_file"):
            await parts.registry(**wrong)
    # It then knows none of the logins that it gave out.
    own_etcd.kill()
    await asyncio.to_thread(own_etcd.start)
    await asyncio.sleep(2 * member.lease)
    await member.registry.refresh()
    assert member.session == session


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"etcd_cert": __file__}, "both etcd_cert and etcd_key"),
        ({"etcd_user": "rbmq"}, "both etcd_user and etcd_password_file"),
        ({"etcd_ca": "/no/such.pem"}, "cluster.etcd_ca: cannot read /no/such.pem"),
        ({"etcd_ca": "/dev/null"}, "is not a PEM file"),
    ],
)
async def test_mistakes_in_the_credentials_are_named(parts, settings, words):
    with pytest.raises(ConfigError, match=words):
        await parts.registry(**settings)


async def test_without_the_extra_the_error_names_it(parts, monkeypatch):
    monkeypatch.setitem(sys.modules, "aetcd.rpc", None)
    with pytest.raises(ConfigError, match=r"pip install 'rocketbufs\[cluster\]'"):
        await parts.registry()
