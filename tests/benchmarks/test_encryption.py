import re
import socket
import ssl

import pytest

from benchmarks.cells.operation import Encrypted
from benchmarks.roster import systems_named
from benchmarks.systems.peer import certificates
from benchmarks.systems.zeromq import ZeroMq
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow

WITH_TLS = ["redis", "nats", "rabbitmq", "zenoh"]


def connection_to(address):
    port = re.match(r"(?:\S*:)?(\d+) ", address)[1]
    return socket.create_connection(("127.0.0.1", int(port)), timeout=30)


@pytest.mark.parametrize("name", WITH_TLS)
def test_a_peer_delivers_everything_over_the_tls_that_the_report_names(name):
    (system,) = systems_named(name, [])
    (run,) = checked_runs([system], [Encrypted(32 << 10)], 0.02)
    assert run.figures.keys() == {"messages_per_second"}
    context = ssl.create_default_context(cafile=certificates()["ca"])
    with system.encrypted().serve(1) as server, connection_to(server.address) as plain:
        if name == "nats":
            with plain.makefile("rb") as greeting:
                assert b'"tls_required":true' in greeting.readline()
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
            cipher, version, bits = secured.cipher()
    assert (version, cipher[:15]) == ("TLSv1.3", f"TLS_AES_{bits}_GCM")
    assert system.encryption.startswith(f"TLS 1.3 with AES-{bits}-GCM")


def test_zeromq_delivers_everything_through_a_proxy_that_asks_for_curve_on_both_sides():
    checked_runs([ZeroMq()], [Encrypted(32 << 10)], 0.02)
    with ZeroMq().encrypted().serve(1) as server:
        for endpoint in server.address.split()[:2]:
            with connection_to(f"{endpoint} ") as plain, plain.makefile("rb") as greeting:
                # The signature and the version of ZMTP, after which a side names its mechanism.
                plain.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00")
                assert greeting.read(17)[12:] == b"CURVE"
