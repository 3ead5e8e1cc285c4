"""A cluster's data directories and keys in etcd, which every later release must open.

Never write them again. A release with a new format adds its own beside them, with
`python -m tests.rbmq.broker.cluster.test_fixture tests/rbmq/broker/cluster/fixtures/v5`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from examples.local_cluster import Etcd
from rbmq._connector.staging import id_of
from tests.support.clusters import Cluster
from tests.support.logs import LogClients
from tests.support.owner import Owner
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only

FIXTURES = Path(__file__).with_name("fixtures")
VERSIONS = sorted({"v4", *(path.name for path in FIXTURES.glob("v*"))})
MESSAGES = [(f"t.{number}", b"%d" % number) for number in range(8)]


def commit_row(mq, run):
    return mq.commit(7, mq.stage([b"staged"], "t.row", id_of("t")), run=run, writer=id_of("t"))


def write_fixture(folder, scratch):
    (basics := scratch / "basics.toml").touch()
    with Etcd(scratch / "etcd") as etcd, Owner() as own:
        cluster = Cluster(scratch, etcd.start(), basics, own, in_process=True).start(2)
        mq = LogClients(cluster.address, cluster.config, own)
        with mq.admin() as admin:
            admin.create_log("gone", ["gone"], copies=1)
            admin.delete_log("gone")
            admin.create_log("t", ["t.>"], copies=2, shards=2)
        with mq.publisher() as pub:
            pub.publish_batch(MESSAGES)
        with mq.reader(log="t", consumer="c") as reader:
            for _ in MESSAGES:
                reader.commit(reader.receive(timeout=WAIT))
        commit_row(mq, "first run")
        for number, broker in enumerate(cluster.brokers):
            broker.stop()
            shutil.copytree(broker.data_dir, folder / f"data-{number}")
        keys = {key: value.decode() for key, value in cluster.keys().items()}
        facts = {"token": cluster.token_file.read_text(), "etcd": keys}
    (folder / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_cluster_starts_on_them_with_all_that_it_had(make_cluster, own, version):
    facts = json.loads((FIXTURES / version / "facts.json").read_text())
    cluster = make_cluster(0, in_process=True)
    cluster.token_file.write_text(facts["token"])
    cluster.put_keys({key: value.encode() for key, value in facts["etcd"].items()})
    for data_dir in sorted((FIXTURES / version).glob("data-*")):
        cluster.brokers.append(broker := cluster.make())
        shutil.copytree(data_dir, broker.data_dir)
        broker.start()
    mq = LogClients(cluster.address, cluster.config, own)
    assert [(each["name"], each["copies"]) for each in mq.admin().logs()] == [("t", 2)]
    assert commit_row(mq, "second run") is False
    with mq.publisher() as pub:
        pub.publish("t.0", b"new")
    added = [("t.0", b"new"), ("t.row", b"staged")]
    for consumer, expected in (("c", added), ("new", MESSAGES + added)):
        with mq.reader(log="t", consumer=consumer, end="latest") as reader:
            assert sorted((each.topic, each.data) for each in reader) == sorted(expected)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_fixture(Path(sys.argv[1]), Path(scratch))
