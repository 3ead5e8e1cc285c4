"""The clients of other languages, unchanged: Node's from npm, and Debian's for Go and for C.

Each program in clients/ gets NATS_URL, NATS_TOKEN, NATS_CA and, in a cluster, another broker's
address as NATS_OTHER. It prints the name of each feature that has worked. For the last, it says
"ready", and its broker is then stopped.
"""

import contextlib
import itertools
import os
import random
import re
import subprocess
import threading
import time
import tomllib
from pathlib import Path

import pytest

import rbmq
from tests.support.children import say
from tests.support.jobs import await_group
from tests.support.snippets import ROOT
from tests.support.users import token, user_keys
from tests.support.waiting import BRIEF, WAIT, background, until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nats clients")]

CLIENTS = Path(__file__).with_name("clients")
FEATURES = ["headers", "groups", "requests", "counts", "echo", "sizes", "access", "jetstream"]
LIBRARIES = {
    "NODE_PATH": str(ROOT / "build/node/node_modules"),
    "GOPATH": "/usr/share/gocode",
    "GO111MODULE": "off",
    "GOCACHE": str(ROOT / "build/go"),
}
USER = {"publish": ["t.>"], "subscribe": ["t.>"], "admin": True}


def environment(**more):
    # A sanitizer's runtime is for the broker alone.
    return {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"} | LIBRARIES | more


def command_for(source, folder):
    program = folder / source.stem
    if source.suffix == ".js":
        return ["node", source]
    if source.suffix == ".go":
        subprocess.run(["go", "build", "-o", program, source], env=environment(), check=True)
    else:
        flags = "-std=gnu2x", "-Wall", "-Wextra", "-Werror", "-lnats", "-pthread"
        subprocess.run(["gcc", source, "-o", program, *flags], env=environment(), check=True)
    return [program]


@contextlib.contextmanager
def running(command, **settings):
    options = {"env": environment(**settings), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        limit = threading.Timer(3 * WAIT, process.kill)
        limit.start()
        try:
            yield process
        finally:
            limit.cancel()
            process.kill()


@pytest.fixture(scope="module", params=["js", "go", "c"])
def features(request, tmp_path_factory):
    return command_for(CLIENTS / f"features.{request.param}", tmp_path_factory.mktemp("client"))


def use_features(command, clients, url, stop, other=""):
    service = clients.subscriber("t.python", token=token("ann"))
    background(lambda: [request.reply(request.data.upper()) for request in service])
    ca = tomllib.loads(clients.config.read_text()).get("tls", {}).get("ca", "")
    settings = {"NATS_URL": url, "NATS_TOKEN": token("ann"), "NATS_CA": ca, "NATS_OTHER": other}
    with running(command, **settings) as process:
        assert [process.stdout.readline().strip() for _ in range(9)] == [*FEATURES, "ready"]
        stop()
        assert (process.stdout.read(), process.wait()) == ("stop\n", 0)


@pytest.mark.tcp_only
@pytest.mark.tls_only
def test_each_feature(features, start, tmp_path):
    mq = start({"max_message_size": "2MiB", **user_keys(tmp_path, ann=USER)})
    use_features(features, mq, mq.nats_address, mq.broker.close)


@pytest.mark.tcp_only
def test_each_feature_in_a_cluster(features, make_ports, tmp_path):
    (tmp_path / "token").write_text(token("ann"))
    settings = {
        "max_message_size": "2MiB",
        "users": {"ann": USER | {"token_file": tmp_path / "token"}},
    }
    _, (first, second) = make_ports(2, in_process=True, broker=settings)
    use_features(
        features, second.broker, first.nats_address, first.broker.stop, second.nats_address
    )


@pytest.mark.tcp_only
@pytest.mark.parametrize(("language", "suffix"), [("javascript", "js"), ("go", "go")])
def test_the_guides_example_prints_what_it_says(mq, tmp_path, language, suffix):
    guide = (ROOT / "docs/nats.md").read_text(encoding="utf-8")
    (code,) = re.findall(rf"^```{language}\n(.*?)^```$", guide, re.DOTALL | re.MULTILINE)
    source = tmp_path / f"example.{suffix}"
    source.write_text(code.replace("127.0.0.1:4222", mq.nats_address))
    promised = re.findall(r"(?:console\.log|fmt\.Println)\(.* // (.*)$", code, re.MULTILINE)
    with running(command_for(source, tmp_path)) as process:
        assert (process.stdout.read().splitlines(), process.wait()) == (promised, 0)
    assert promised


def work(address):
    with rbmq.Worker(address, "t", log="t", group="g", max_attempts=1000) as worker:
        for job in worker:
            time.sleep(0.001)
            say(int(job.data))
            job.ack()


@pytest.mark.tcp_only
def test_a_node_worker_and_a_python_worker_share_a_queue_through_kills_of_each(start, spawn):
    mq = start({"logs.t.topics": ["t"], "resume_within": BRIEF})
    chance, count, by_node, by_python = random.Random(18), 6000, [], []
    config = {"durable_name": "g", "ack_policy": "explicit"}
    mq.talker().ask("$JS.API.CONSUMER.DURABLE.CREATE.t.g", {"config": config})
    mq.publisher().publish_many("t", [b"%d" % number for number in range(count)])

    def run_node(is_enough):
        with running(["node", CLIENTS / "worker.js"], NATS_URL=mq.nats_address) as process:
            reading = background(lambda: by_node.extend(map(int, process.stdout)))
            until(is_enough, 3 * WAIT)
            process.kill()
            reading.result(WAIT)

    def run_python(is_enough):
        child = spawn(work, mq.address)
        background(lambda: by_python.extend(iter(child.hear, None)))
        until(is_enough, 3 * WAIT)
        child.kill()

    def kill_often(run, done, shares):
        for goal in itertools.accumulate(shares):
            run(lambda goal=goal: len(done) >= goal)
        run(lambda: (group := mq.group())["waiting"] + group["in_hand"] == 0)

    shares = [[chance.randint(1, 150) for _ in range(6)] for _ in range(2)]
    node = background(kill_often, run_node, by_node, shares[0])
    kill_often(run_python, by_python, shares[1])
    node.result()
    until(lambda: set(by_node + by_python) == set(range(count)))
    await_group(mq, waiting=0, in_hand=0, dead=0)
    assert len(by_node + by_python) < count + 12 * 100
