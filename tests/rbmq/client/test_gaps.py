"""How a live subscriber takes the broker's notes of gaps."""

import json
import socket

import pytest

import rbmq
from rbmq._wire.protocol import REPLY_BUFFER_SIZE
from tests.support.proxy import address_of, endpoint
from tests.support.raw_client import BID, SIZE, STREAM, record
from tests.support.raw_peer import OUT_END, Kind, RawPeer, data, frame
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.tcp_only

GAP = 8
UNKNOWN = (1 << 64) - 1


def gap(reason, count):
    return record(b"", payload=reason, kind=GAP, envelope=(0, count))


@pytest.fixture
def sent(listen, config, own):
    """Plays a broker that sends these records. Returns its subscriber."""

    def send(*records, **options):
        server = own(socket.create_server(endpoint(listen)))
        server.settimeout(WAIT)
        connecting = background(rbmq.Subscriber, address_of(server), config=config, **options)
        peer = own(RawPeer(server.accept()[0])).greet()
        peer.expect(Kind.SUBSCRIBE)
        peer.send(frame(Kind.SUBSCRIBED, BID))
        peer.send(frame(Kind.SUBSCRIBE, BID, REPLY_BUFFER_SIZE, flags=STREAM))
        for _ in ("hello", "open"):
            answer = {"op": "ok", "id": json.loads(peer.expect(Kind.MESSAGE).body)["id"]}
            answer["max_message_size"] = SIZE
            peer.send(frame(Kind.MESSAGE, flags=OUT_END, body=json.dumps(answer).encode()))
        subscriber = own(connecting.result(WAIT))
        peer.send(data(0, b"".join(records)))
        return subscriber

    return send


def test_the_callback_runs_between_the_messages_around_a_gap(sent):
    seen = []
    records = record(payload=b"a"), gap(b"dropped", 3), gap(b"away", UNKNOWN), record(payload=b"b")
    sub = sent(*records, on_gap=seen.append)
    for _ in range(2):
        seen.append([each.data for each in sub.receive_many(timeout=WAIT)])
    assert seen == [[b"a"], rbmq.Gap("dropped", 3), rbmq.Gap("away"), [b"b"]]


def test_without_a_callback_losses_are_logged_and_close_ones_share_a_warning(sent, caplog):
    sub = sent(*[gap(b"dropped", 2)] * 50, gap(b"away", UNKNOWN), record())
    assert sub.receive(WAIT).offset is None
    until(lambda: "has lost an unknown number of messages (away)" in caplog.text)
    counts = [each.args[1] for each in caplog.records if "(dropped)" in each.getMessage()]
    assert sum(counts) == 100
    assert len(counts) < 50
