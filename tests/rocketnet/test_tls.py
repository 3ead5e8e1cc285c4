"""What TLS admits and refuses. The other suites run over it too."""

import codecs
import pickle
import random
import socket
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import rocketbufs as rb
from rocketnet._tls import portable
from tests.support.certificates import Authority
from tests.support.proxy import Gateway, Proxy, endpoint
from tests.support.raw_peer import MAGIC, Kind, RawPeer, frame
from tests.support.waiting import SILENCE, WAIT, background, until

pytestmark = pytest.mark.tls_only

NOW = datetime.now(UTC)
DAY = timedelta(days=1)
MIB = 1 << 20
KEY_LIFE = 256 * MIB
TLS_1_3, HANDSHAKE, KEY_UPDATE = ssl.TLSVersion.TLSv1_3, 22, 24
# No refusal may take a timeout to come.
PATIENT = {"peer_timeout": "1h"}


@pytest.fixture
def tls(authority):
    return authority.issue("127.0.0.1")


@pytest.fixture
def serve(own):
    return lambda tls: own(rb.Listener("127.0.0.1:0", config=rb.Config(tls=tls, **PATIENT)))


@pytest.fixture
def dial(own):
    def connect(address, tls):
        return own(rb.Connection(address, config=rb.Config(tls=tls, **PATIENT), timeout=WAIT))

    return connect


def complaint_of(listener, caplog):
    def logged():
        with pytest.raises(TimeoutError):
            listener.accept(0)
        return caplog.text

    return until(logged)


def stream_over(listener, connection, own):
    out, rin = own(rb.ROut(listener.accept(WAIT))), own(rb.RIn(connection))
    out.create_buffer(1, 1 << 20)
    rin.subscribe(1, 1 << 20)
    return out, rin


def carries_data(listener, connection, own):
    out, rin = stream_over(listener, connection, own)
    out.write(1, b"through")
    return bytes(rin.receive(WAIT)[1]) == b"through"


def test_a_wrong_authority_is_named_on_both_sides(serve, dial, tls, tmp_path, caplog):
    listener = serve(tls)
    with pytest.raises(rb.ConnectionLost, match=r"not trusted .*set ca under \[tls\]"):
        dial(listener.address, {"ca": Authority(tmp_path).ca})
    assert "unknown ca" in complaint_of(listener, caplog)


def test_without_a_ca_the_systems_authorities_are_trusted(serve, dial, tls, spawn, monkeypatch):
    def connect(address):
        rb.Connection(address, config=rb.Config(tls={})).close()

    listener = serve(tls)
    with pytest.raises(rb.ConnectionLost, match="not trusted"):
        dial(listener.address, {})
    monkeypatch.setenv("SSL_CERT_FILE", tls["ca"])
    spawn(connect, listener.address).ends_cleanly()


@pytest.mark.parametrize(
    ("host", "names"),
    [("127.0.0.1", ["127.0.0.2", "localhost"]), ("localhost", ["127.0.0.1", "broker.example"])],
)
def test_a_wrong_name_is_refused(serve, dial, authority, host, names):
    _, port = endpoint(serve(authority.issue(*names)).address)
    with pytest.raises(rb.ConnectionLost, match=f"not for the name {host}"):
        dial(f"{host}:{port}", {"ca": authority.ca})


@pytest.mark.parametrize(
    ("start", "cause"), [(NOW - 2 * DAY, "has expired"), (NOW + DAY, "is not yet valid")]
)
def test_a_certificate_out_of_its_time_is_refused(serve, dial, authority, start, cause):
    tls = authority.issue("127.0.0.1", not_before=start, not_after=start + DAY)
    with pytest.raises(rb.ConnectionLost, match=f"certificate {cause}"):
        dial(serve(tls).address, tls)


def test_a_plain_client_learns_that_it_needs_tls(serve, dial, tls, caplog):
    listener = serve(tls)
    with pytest.raises(rb.ConnectionLost, match="it uses TLS, and this side does not"):
        dial(listener.address, None)
    assert "it does not use TLS" in complaint_of(listener, caplog)


def test_a_client_with_tls_never_talks_to_a_plain_server(serve, dial, tls, caplog):
    listener = serve(None)
    with pytest.raises(rb.ConnectionLost, match="it does not use TLS, and this side does"):
        dial(listener.address, tls)
    assert "it uses TLS" in complaint_of(listener, caplog)


def test_a_client_ends_with_an_alert_for_a_plain_server_which_may_have_had_nothing_else(
    dial, tls, own
):
    server = own(socket.create_server(("127.0.0.1", 0)))
    dialling = background(dial, f"127.0.0.1:{server.getsockname()[1]}", tls)
    peer = own(server.accept()[0])
    peer.settimeout(WAIT)
    peer.sendall(MAGIC)
    assert "it does not use TLS" in str(dialling.exception(WAIT))
    assert b"".join(iter(lambda: peer.recv(4096), b"")).endswith(bytes([21, 3, 3, 0, 2, 2, 70]))


def test_a_chain_through_an_intermediate_is_followed(serve, dial, authority, own):
    tls = authority.issue("localhost", signer=authority.signer.create_child_ca())
    _, port = endpoint((listener := serve(tls)).address)
    assert carries_data(listener, dial(f"localhost:{port}", {"ca": authority.ca}), own)


def pythons_client(address, ca, version, on_message=None):
    context = ssl.create_default_context(cafile=ca)
    context._msg_callback = on_message
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.minimum_version = context.maximum_version = version
    connected = socket.create_connection(endpoint(address), WAIT)
    return context.wrap_socket(connected, server_hostname="127.0.0.1")


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_any_client_of_tls_1_2_or_later_can_speak_the_protocol(serve, tls, own, version):
    peer = own(RawPeer(pythons_client(serve(tls).address, tls["ca"], version))).greet()
    peer.send(frame(Kind.SYNC, value=7))
    assert peer.expect(Kind.SYNCED).value == 7


def test_tls_1_2_gets_the_cipher_whose_keys_do_not_wear_out(serve, tls, own):
    client = own(pythons_client(serve(tls).address, tls["ca"], ssl.TLSVersion.TLSv1_2))
    assert "CHACHA20" in client.cipher()[0]


@pytest.mark.parametrize("sender", ["this side", "the peer"])
def test_keys_are_changed_long_before_they_wear_out(serve, tls, own, sender):
    def on_message(connection, direction, version, content, kind, data):
        if (content, kind) == (HANDSHAKE, KEY_UPDATE):
            updates.append(direction)

    listener, updates, count = serve(tls), [], KEY_LIFE // MIB + 2
    peer = own(RawPeer(pythons_client(listener.address, tls["ca"], TLS_1_3, on_message))).greet()
    if sender == "this side":
        out = own(rb.ROut(listener.accept(WAIT)))
        out.create_buffer(1, MIB)
        peer.send(frame(Kind.SUBSCRIBE, bid=1, value=count * MIB))
        peer.expect(Kind.SUBSCRIBED)
        writing = background(lambda: [out.write(1, bytes(MIB)) for _ in range(count)])
        for _ in range(count):
            assert peer.expect(Kind.DATA).body == bytes(MIB)
        writing.result(WAIT)
    else:
        rin = own(rb.RIn(listener.accept(WAIT)))
        subscribing = background(rin.subscribe, 1, MIB)
        peer.expect(Kind.SUBSCRIBE)
        peer.send(frame(Kind.SUBSCRIBED, bid=1))
        subscribing.result(WAIT)
        for _ in range(count):
            peer.send(frame(Kind.DATA, bid=1, value=MIB) + bytes(MIB))
            rin.data_consumed(1, len(rin.receive(WAIT)[1]))
            peer.expect(Kind.CREDIT)
    assert updates == (["read"] if sender == "this side" else ["read", "write"])
    peer.close()


@pytest.mark.heavy
@pytest.mark.slow
def test_segments_pass_both_ways_through_changes_of_keys(serve, dial, tls, own):
    def pump(out, rin):
        payload = random.Random(1).randbytes(300_001)
        numbers = range(3 * KEY_LIFE // len(payload))
        writing = background(lambda: [out.write(1, payload) for _ in numbers])
        for _ in numbers:
            assert bytes(rin.receive(WAIT)[1]) == payload
            rin.data_consumed(1, len(payload))
        writing.result(WAIT)

    listener = serve(tls)
    ends = dial(listener.address, tls), listener.accept(WAIT)
    outs, rins = [own(rb.ROut(end)) for end in ends], [own(rb.RIn(end)) for end in ends[::-1]]
    for out, rin in zip(outs, rins, strict=True):
        out.create_buffer(1, MIB)
        rin.subscribe(1, MIB)
    for pumping in [background(pump, *pair) for pair in zip(outs, rins, strict=True)]:
        pumping.result(4 * WAIT)


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion:DeprecationWarning")
def test_tls_1_1_is_refused(serve, tls):
    with pytest.raises(ssl.SSLError, match="alert protocol version"):
        pythons_client(serve(tls).address, tls["ca"], ssl.TLSVersion.TLSv1_1)


@pytest.mark.parametrize(("piece", "most"), [(7, 300), (1500, 100_000), (65536, 400_000)])
def test_segments_pass_however_the_records_are_cut(serve, dial, tls, own, piece, most):
    listener, dice = serve(tls), random.Random(piece)
    out, rin = stream_over(listener, dial(own(Proxy(listener.address, piece)).address, tls), own)
    payloads = [dice.randbytes(dice.randint(1, most)) for _ in range(40)]
    writing = background(lambda: [out.write(1, payload) for payload in payloads])
    for payload in payloads:
        bid, segment = rin.receive(WAIT)
        assert bytes(segment) == payload
        rin.data_consumed(bid, len(payload))
    writing.result(WAIT)


def test_nothing_can_be_read_on_the_way_and_a_changed_byte_is_never_delivered(
    serve, dial, tls, own
):
    listener, seen, flip = serve(tls), bytearray(), []

    def meddle(data):
        seen.extend(data)
        return data[:-1] + bytes([data[-1] ^ 1]) if flip else data

    proxy = own(Proxy(listener.address, meddle=meddle))
    out, rin = stream_over(listener, dial(proxy.address, tls), own)
    out.write(1, b"a secret" * 100)
    assert bytes(rin.receive(WAIT)[1]) == b"a secret" * 100
    assert len(seen) > 800
    assert b"a secret" not in seen
    assert b"RKTBUFS" not in seen
    flip.append(True)
    out.write(1, b"another")
    with pytest.raises(rb.ConnectionLost, match="TLS failed"):
        rin.receive(WAIT)


def test_a_cut_inside_a_record_is_a_lost_connection(serve, dial, tls, own):
    listener = serve(tls)
    gateway = own(Gateway(listener.address))
    out, rin = stream_over(listener, dial(gateway.address, tls), own)
    gateway.cut_after(500, "server")
    out.write(1, bytes(1000))
    with pytest.raises(rb.ConnectionLost, match="hung up"):
        rin.receive(WAIT)


def test_strangers_and_silent_handshakes_are_sent_away(own, tls, dial):
    listener = own(rb.Listener("127.0.0.1:0", config=rb.Config(tls=tls, peer_timeout=SILENCE)))
    for words in (b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\xff\xff" + bytes(99), b"\x16", b""):
        stranger = own(RawPeer.dial(listener.address))
        stranger.send(words)
        assert b"RKTBUFS" not in stranger.read_to_the_end()
    assert carries_data(listener, dial(listener.address, tls), own)


@pytest.mark.parametrize("transport", ["shm", "rdma"])
def test_a_client_refuses_a_transport_that_tls_cannot_cover(dial, tls, transport):
    with pytest.raises(rb.ConfigError, match=f"{transport} is never encrypted"):
        dial(f"{transport}://127.0.0.1:1", tls)


def test_files_as_windows_saves_them_work(serve, dial, tls, tmp_path):
    saved = {key: tmp_path / f"my {key}.pem" for key in tls}
    for key, path in saved.items():
        path.write_bytes(codecs.BOM_UTF8 + Path(tls[key]).read_bytes().replace(b"\n", b"\r\n"))
    assert dial(serve(saved).address, saved).transport == "tcp"


def test_each_unusable_file_is_named(serve, dial, authority, tls, tmp_path):
    from cryptography.hazmat.primitives import serialization as pem

    def file(content):
        (path := tmp_path / f"{len(content)}.pem").write_bytes(content)
        return path

    locked = pem.load_pem_private_key(Path(tls["key"]).read_bytes(), None).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.BestAvailableEncryption(b"word")
    )
    for changes, complaint in [
        ({"key": None}, "set both cert and key"),
        ({"cert": tmp_path / "absent"}, "tls.cert: cannot read .*absent: No such file"),
        ({"cert": tls["key"]}, "tls.cert: .* is no usable certificate"),
        ({"key": tls["cert"]}, "tls.key: .* holds no private key"),
        ({"key": file(locked)}, "tls.key: .* has a passphrase"),
        ({"key": authority.issue("other")["key"]}, "tls.key: .* is not the key of"),
    ]:
        with pytest.raises(rb.ConfigError, match=complaint):
            serve(tls | changes)
    text = Path(tls["ca"]).read_text()
    for ca, complaint in [
        (tmp_path, "cannot read"),
        (file(b""), "holds no certificate"),
        (file(ssl.PEM_cert_to_DER_cert(text)), "holds no certificate in PEM"),
        (file((text + text[:100] + text[180:]).encode()), "damaged"),
    ]:
        with pytest.raises(rb.ConfigError, match=f"tls.ca: .*{complaint}"):
            dial("127.0.0.1:1", {"ca": ca})


def test_a_portable_config_needs_no_file_and_has_no_key(serve, tls, tmp_path):
    (ca := tmp_path / "ca.pem").write_bytes(Path(tls["ca"]).read_bytes())
    pickled = pickle.dumps(portable(rb.Config(tls=tls | {"ca": ca})))
    listener = serve(tls)
    ca.unlink()
    with rb.Connection(listener.address, config=pickle.loads(pickled)):
        assert b"PRIVATE KEY" not in pickled
