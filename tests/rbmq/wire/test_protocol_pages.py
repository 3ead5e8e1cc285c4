import re
import socket
from typing import get_args

import pytest

import rbmq
from rbmq._wire.protocol import AnyRequest, News, Ok, Refused
from tests.support.snippets import ROOT
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only


def documented_exchange():
    page = (ROOT / "docs/protocol.md").read_text(encoding="utf-8")
    for client, direction, notation in re.findall(r"^([SP])([<>]) ([^#\n]*)", page, re.MULTILINE):
        parts = re.findall(r"'([^']*)'|(\w+)", notation)
        yield client, direction, b"".join(t.encode() or bytes.fromhex(h) for t, h in parts)


def read_exactly(connection, size):
    return b"".join(connection.recv(1) for _ in range(size))


def test_a_broker_answers_the_example_with_the_documented_bytes(own, listen, config, monkeypatch):
    # The example leaves out the list of capabilities, which grows with every release.
    monkeypatch.setattr("rbmq._wire.protocol.CAPABILITIES", ())
    host, port = own(rbmq.Broker(listen, config=config)).address.split(":")
    sockets = {client: own(socket.create_connection((host, int(port)), WAIT)) for client in "SP"}
    exchange = list(documented_exchange())
    assert len(exchange) > 30
    for client, direction, data in exchange:
        if direction == ">":
            sockets[client].sendall(data)
        else:
            assert read_exactly(sockets[client], len(data)) == data


@pytest.mark.parametrize("message", get_args(AnyRequest | News | Ok | Refused))
def test_the_pages_spell_each_message_and_key_as_it_is_sent(message):
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/protocol*.md"))
    names = {message.__struct_config__.tag, *message.__struct_encode_fields__}
    set_by_the_broker = {"certified", "tenant"}
    assert names - set_by_the_broker <= set(re.findall(r'[`"](\w+)(?=[`"])', pages))
