"""`rbmq broker` as it joins a cluster or is refused, and as strangers claim to be brokers."""

import contextlib
import random
import shutil
import subprocess
import sys

import msgspec
import pytest

from examples.local_cluster import StartFailed, free_ports
from rbmq._wire import protocol
from rbmq.broker._cluster.calls import Named, Question, Questions
from rbmq.broker._cluster.handshake import Challenge, Proof
from rbmq.broker._cluster.identity import read_identity
from rbmq.broker._cluster.tokens import Tokens
from rbmq.broker._cluster.wire import encode
from rocketbufs import Closed, Connection, ConnectionLost
from rocketnet._core import OUT
from tests.support.members import files_in, keys_in
from tests.support.owner import Owner
from tests.support.waiting import WAIT, many, until

pytestmark = pytest.mark.tcp_only
WHOLE = b"\3"


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with Owner() as own:
        yield start_cluster(own, 1)


def refusal_of(cluster, broker):
    """The one line with which it exits, having changed nothing."""

    def state():
        exists = broker.data_dir.exists()
        return keys_in(cluster.etcd, cluster.name), exists and files_in(broker.data_dir)

    before, said = state(), broker.output()
    with pytest.raises(StartFailed):
        broker.start()
    assert (broker.process.returncode, state()) == (1, before)
    (line,) = broker.output().removeprefix(said).splitlines()
    return line


def copy_of(cluster, /, **settings):
    twin = cluster.make(**settings)
    shutil.copytree(cluster.brokers[0].data_dir, twin.data_dir)
    return twin


def test_a_wrong_token(cluster, tmp_path):
    (token := tmp_path / "token").write_text("a guess")
    broker = cluster.make(cluster={"token_file": token})
    assert f"the token in {token} is not that of the cluster" in refusal_of(cluster, broker)


def test_the_directory_of_another_cluster(cluster, make_cluster):
    other = make_cluster(1, in_process=True)
    other.brokers[0].stop()
    broker = cluster.make()
    shutil.copytree(other.brokers[0].data_dir, broker.data_dir)
    assert f"belongs to the cluster '{other.name}'" in refusal_of(cluster, broker)


@pytest.mark.slow
def test_an_etcd_that_has_been_emptied(cluster, own_etcd):
    broker = copy_of(cluster, cluster={"etcd": own_etcd.address})
    assert "or was emptied" in refusal_of(cluster, broker)
    assert not keys_in(own_etcd, cluster.name)


@pytest.mark.slow
def test_no_etcd_at_all_for_a_directory_of_a_cluster(cluster):
    assert "with --etcd" in refusal_of(cluster, copy_of(cluster, cluster={"etcd": []}))


@pytest.mark.slow
def test_two_brokers_on_one_identity(cluster):
    assert "is running already" in refusal_of(cluster, copy_of(cluster))
    assert cluster.still_serves()


@pytest.mark.slow
def test_an_etcd_that_cannot_be_reached(cluster):
    address = f"127.0.0.1:{free_ports('127.0.0.1')[0]}"
    broker = cluster.make(cluster={"etcd": address})
    assert f"cannot reach etcd at {address}" in refusal_of(cluster, broker)


@pytest.mark.slow
def test_an_address_that_nobody_could_connect_to(cluster):
    broker = cluster.make(cluster={"advertise": "0.0.0.0:7420"})
    assert "--advertise" in refusal_of(cluster, broker)


@pytest.mark.slow
def test_a_removed_broker(make_cluster):
    cluster = make_cluster(2)
    leaving = cluster.brokers.pop()
    leaving.stop()
    cluster.admin().remove_broker(leaving.id)
    until(lambda: len(cluster.status()["brokers"]) == 1)
    assert "was removed from the cluster" in refusal_of(cluster, leaving)


@pytest.mark.slow
def test_a_broker_that_was_killed_comes_back_as_itself(make_cluster):
    cluster = make_cluster(1)
    (broker,), before = cluster.brokers, cluster.status()["brokers"]
    broker.kill()
    broker.start()
    assert cluster.status()["brokers"] == before
    assert broker.stop() == 0


@pytest.mark.slow
def test_options_alone_make_a_cluster(own_etcd, tmp_path):
    options = f"--etcd={own_etcd.address} --listen=127.0.0.1:0 --advertise=localhost:7".split()
    command = [sys.executable, "-m", "rbmq", "broker", f"--data-dir={tmp_path / 'data'}", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as broker:
        try:
            assert broker.stdout.readline().startswith(b"listening on")
            assert b"localhost:7" in b"".join(
                each for each, _ in keys_in(own_etcd, "rbmq").values()
            )
        finally:
            broker.terminate()
        assert broker.wait(WAIT) == 0


# Strangers


def mangled(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 8, 99])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(data)


@contextlib.contextmanager
def challenged(cluster):
    """A link that has said hello as a broker, and the proof with which it would get in."""
    broker, name, nonce = cluster.brokers[0], "f" * 16, bytes(32)
    with Connection(broker.address, config=cluster.config) as connection:
        link = connection._link
        link.send_control(OUT, protocol.encode(protocol.Hello(protocol.VERSION, "broker", name)))
        piece = until(lambda: link.take_control(OUT))
        challenge = msgspec.msgpack.decode(piece[1:], type=Challenge).nonce
        cluster_id = read_identity(broker.data_dir).cluster_id
        terms = encode(("dialer", cluster_id, name, broker.id, challenge, nonce))
        yield link, Proof(nonce, Tokens(cluster.token_file).prove(terms))


def last_words(link, pieces):
    """Sends those, and then what ends any wire. Returns the whole messages that come back."""
    with contextlib.suppress(Closed, ConnectionLost):
        for piece in (*pieces, b"\xff"):
            link.send_control(OUT, piece)
    until(lambda: link.is_over)
    heard = []
    with contextlib.suppress(Closed, ConnectionLost):
        while True:
            heard.append(link.take_control(OUT))
    return [piece for piece in heard if piece.startswith(WHOLE)]


def test_no_mangled_proof_gets_in(cluster):
    rng = random.Random(1)
    with challenged(cluster) as (link, proof):
        assert last_words(link, [WHOLE + encode(proof)])
    for _ in range(many(60)):
        with challenged(cluster) as (link, proof):
            proof.proofs = [rng.randbytes(32)]
            assert not last_words(link, [mangled(WHOLE + encode(proof), rng)])
    assert "Traceback" not in cluster.brokers[0].output()
    assert cluster.still_serves()


def test_no_mangled_message_harms_a_broker(cluster):
    rng = random.Random(2)
    opening, question = encode(Named.of(Questions())), encode(Question(1, Named.of(Questions())))
    pieces = [WHOLE + opening, b"\1" + question[:5], b"\2" + question[5:], WHOLE + question]
    for _ in range(many(60)):
        with challenged(cluster) as (link, proof):
            changed = [mangled(each, rng) if rng.random() < 0.4 else each for each in pieces]
            assert last_words(link, [WHOLE + encode(proof), *changed])
    assert "Traceback" not in cluster.brokers[0].output()
    assert cluster.still_serves()
