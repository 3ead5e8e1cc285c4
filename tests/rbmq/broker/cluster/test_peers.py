"""Connections between brokers: who gets one, and what passes over it."""

import asyncio
import random

import msgspec
import pytest
import pytest_asyncio

from rbmq import LogError
from rbmq._wire import protocol
from rbmq.broker._cluster.handshake import Challenge, Proof
from rbmq.broker._cluster.tokens import Tokens
from rbmq.broker._cluster.wire import Wire
from rocketbufs import Connection, ConnectionLost
from rocketnet._core import IN, OUT
from tests.support.members import Parts, eventually
from tests.support.waiting import BRIEF, SILENCE, WAIT

pytestmark = pytest.mark.asyncio
OVER_THE_WINDOW = 3 << 20


class Text(msgspec.Struct, tag=True):
    content: bytes = b""


class Number(msgspec.Struct, tag=True):
    value: int


@pytest_asyncio.fixture
async def parts(etcd, tmp_path, config, listen):
    async with Parts(etcd, tmp_path, config, listen) as made:
        yield made


@pytest_asyncio.fixture
async def pair(parts):
    first, second = await parts.peers("a"), await parts.peers("b")
    await first.membership.registry.refresh()
    return first, second


async def both_ends(first, second):
    """The wires of one connection, the dialer's first."""
    arrived = asyncio.Queue()

    async def keep(wire, _opening):
        arrived.put_nowait(wire)
        await asyncio.Event().wait()

    second.serve(Number, keep)
    return await first.dial(second.id, Number(0)), await arrived.get()


async def echo(question):
    return question


@pytest.mark.every_transport
async def test_messages_of_any_size_arrive_whole_and_in_order_even_before_a_close(pair):
    first, second = pair
    noise = random.Random(1).randbytes(OVER_THE_WINDOW)
    messages = [Text(noise[:size]) for size in (0, *range(4068, 4080), len(noise))] + [Number(7)]

    async def send_all(wire, opening):
        assert (wire.peer, opening) == (first.id, Text(noise))
        await asyncio.gather(*map(wire.send, messages))

    second.serve(Text, send_all)
    wire = await first.dial(second.id, Text(noise))
    assert [await wire.receive(Text | Number) for _ in messages] == messages
    await wire.closed()
    with pytest.raises(ConnectionLost, match="has closed the connection"):
        await wire.receive(Text)
    with pytest.raises(ConnectionLost):
        await wire.send(Text())


async def test_a_sender_is_held_back_and_may_give_up_in_the_middle_of_a_message(pair):
    near, far = await both_ends(*pair)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(near.send(Text(bytes(OVER_THE_WINDOW))), BRIEF)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(far.receive(Text), BRIEF)
    await near.send(Text(b"next"))
    assert await far.receive(Text) == Text(b"next")


async def test_a_detached_link_stays_open_with_what_has_come_since(pair):
    near, far = await both_ends(*pair)
    await near.send(Number(1))
    near.detach()._link.send_control(OUT, b"raw")
    near.close()
    await far.receive(Number)
    link = far.detach()._link
    await pair[1].close()
    assert await eventually(lambda: link.take_control(IN)) == b"raw"
    assert not link.is_over


async def test_a_message_of_the_wrong_kind_ends_the_wire_and_the_peer_hears_why(pair):
    near, far = await both_ends(*pair)
    await near.send(Text())
    for wire in (far, near):
        with pytest.raises(ConnectionLost, match="message is malformed"):
            await wire.receive(Number)


async def test_the_dialer_gets_the_error_of_a_handler_but_not_a_bug(pair, caplog):
    first, second = pair

    async def fail(_wire, opening):
        raise LogError("no such log") if opening.value else KeyError("a bug")

    second.serve(Number, fail)
    for opening, kind, words in [
        (Number(1), LogError, "no such log"),
        (Number(0), ConnectionLost, "failed to serve"),
        (Text(), ValueError, "does not know the request 'Text'"),
    ]:
        with pytest.raises(kind, match=words):
            await (await first.dial(second.id, opening)).receive(Text)
    assert "KeyError" in caplog.text
    with pytest.raises(TypeError, match="two kinds"):
        second.serve(Number, fail)


@pytest.mark.parametrize("whom", [0, 1], ids=["itself", "another"])
async def test_questions_overtake_each_other_and_errors_travel(pair, whom):
    asker, asked = pair[0], pair[whom]
    release, finished = asyncio.Event(), []

    async def answer(question):
        if question.value < 0:
            raise LogError("negative")
        if question.value == 0:
            await release.wait()
            finished.append(True)
        return Number(2 * question.value)

    asked.answer(Number, answer)
    slow = asyncio.create_task(asker.ask(asked.id, Number(0), Number, WAIT))
    answers = await asyncio.gather(*(asker.ask(asked.id, Number(n), Number, WAIT) for n in (1, 2)))
    assert answers == [Number(2), Number(4)]
    with pytest.raises(LogError, match="negative"):
        await asker.ask(asked.id, Number(-1), Number, WAIT)
    with pytest.raises(TimeoutError, match="did not answer within"):
        await asker.ask(asked.id, Number(0), Number, BRIEF)
    release.set()
    assert await slow == Number(0)
    await eventually(lambda: len(finished) == 2)


@pytest.mark.parametrize("end", ["presence", "connection", "asker"])
async def test_a_question_fails_as_soon_as_no_answer_can_come(pair, end):
    first, second = pair
    asked = asyncio.Event()

    async def hang(_question):
        asked.set()
        await asyncio.Event().wait()

    second.answer(Text, hang)
    asking = asyncio.create_task(first.ask(second.id, Text(), Text, WAIT))
    await asked.wait()
    await {"presence": second.membership.leave, "connection": second.close, "asker": first.close}[
        end
    ]()
    for each in (asking, first.ask(second.id, Text(), Text, WAIT)):
        with pytest.raises(ConnectionLost):
            await each


async def test_a_dial_that_is_cancelled_at_any_point_leaves_no_connection(pair, monkeypatch):
    first, second = pair
    made = []

    def connect(*args, **options):
        made.append(connection := Connection(*args, **options))
        return connection

    monkeypatch.setattr("rbmq.broker._cluster.peers.Connection", connect)
    second.serve(Text, lambda wire, _: wire.closed())
    for steps in (1, 2, 4, 16, 64, 256, 1024):
        dialing, count = asyncio.create_task(first.dial(second.id, Text())), len(made)
        for _ in range(steps):
            await asyncio.sleep(0)
        if not dialing.cancel():
            dialing.result().close()
        await eventually(lambda count=count: len(made) > count and made[-1]._link.is_over)


# Who gets one


async def test_brokers_talk_if_they_share_one_token_and_not_otherwise(pair, parts, caplog):
    first, second = pair
    second.answer(Text, echo)
    for mine, theirs in [("new\nold", "old"), ("old", "new\nold")]:
        first.membership.tokens = Tokens(parts.file(mine))
        second.membership.tokens = Tokens(parts.file(theirs))
        (await first.dial(second.id, Text())).close()
    first.membership.tokens = Tokens(parts.file("guess"))
    with pytest.raises(ConnectionLost, match="different tokens"):
        await first.ask(second.id, Text(), Text, WAIT)
    assert second.refusals == 1
    assert "as a broker" in caplog.text


@pytest.mark.parametrize("differs", ["cluster_id", "id"])
async def test_a_proof_is_for_one_broker_of_one_cluster(pair, monkeypatch, differs):
    first, second = pair
    monkeypatch.setattr(second.membership, differs, "0" * 16)
    with pytest.raises(ConnectionLost, match="not the one that was meant"):
        await first.dial(second.id, Text())


async def test_a_dialer_sends_nothing_to_one_that_merely_reflects_its_proof(pair, monkeypatch):
    first, second = pair
    openings = []

    async def reflect(wire, _membership):
        await wire.send(Challenge(bytes(32)))
        await wire.send(await wire.receive(Proof))

    monkeypatch.setattr("rbmq.broker._cluster.peers.examine", reflect)
    second.serve(Text, lambda *call: echo(openings.append(call)))
    with pytest.raises(ConnectionLost, match="cannot prove that it is the broker"):
        await first.dial(second.id, Text())
    assert not openings


async def test_a_forgotten_broker_is_turned_away(pair):
    first, second = pair
    await second.membership.forget(first.id)
    with pytest.raises(ConnectionLost, match="has been removed"):
        await first.dial(second.id, Text())


async def stranger_at(peers, parts, name="f" * 16):
    """A wire that has said hello as a broker, and has had its challenge."""
    connection = await asyncio.to_thread(Connection, peers.address, config=parts.config)
    wire = Wire(parts.enter_context(connection), OUT, peers._dispatcher, peers.id)
    wire.link.send_control(OUT, protocol.encode(protocol.Hello(protocol.VERSION, "broker", name)))
    await wire.receive(Challenge)
    return wire


async def test_a_proof_has_no_token_in_it_and_is_good_once(pair, parts, monkeypatch):
    first, second = pair
    sent, send = [], Wire.send
    monkeypatch.setattr(Wire, "send", lambda wire, each: sent.append(each) or send(wire, each))
    await first.dial(second.id, Text())
    assert b"a secret" not in msgspec.msgpack.encode(sent)
    wire = await stranger_at(second, parts, first.id)
    await wire.send(next(each for each in sent if isinstance(each, Proof)))
    with pytest.raises(PermissionError, match="different tokens"):
        await wire.receive(Proof)


async def test_a_stranger_gets_little_memory_and_few_descriptors(parts, monkeypatch):
    peers = await parts.peers("a")
    wire = await stranger_at(peers, parts)
    await wire.send(Text(bytes(10_000)))
    with pytest.raises(ConnectionLost, match="over 4096 bytes"):
        await wire.receive(Proof)
    oldest = await stranger_at(peers, parts)
    spare = 2 * oldest.link.descriptors
    monkeypatch.setattr("rbmq.broker._cluster.peers.spare_descriptors", lambda: spare)
    newer = [await stranger_at(peers, parts) for _ in range(2)]
    with pytest.raises(ConnectionLost, match="too many connections"):
        await oldest.receive(Proof)
    assert not any(each.link.is_over for each in newer)


@pytest.mark.slow
async def test_a_stranger_gets_little_time(parts):
    parts.config = parts.config.replace(peer_timeout=SILENCE)
    wire = await stranger_at(await parts.peers("a"), parts)
    with pytest.raises(ConnectionLost, match="no proof in time"):
        await wire.receive(Proof)
