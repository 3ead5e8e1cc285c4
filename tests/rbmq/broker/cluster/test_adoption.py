"""A lone broker's data directory joins a cluster, with its logs."""

import itertools
import json
import os
import shutil
import signal

import pytest

import rbmq
from rbmq.broker._cluster.registry import Registry
from tests.rbmq.broker.logs.test_fixture import (
    BATCH,
    COMMITTED,
    FIXTURES,
    MESSAGES,
    VERSIONS,
    commit_row,
    times_in,
    typed,
)
from tests.support.children import say
from tests.support.logs import LogClients
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only


def bring(cluster, version):
    """A broker that has not started."""
    cluster.brokers.append(broker := cluster.make())
    shutil.copytree(FIXTURES / version / "data", broker.data_dir)
    return broker


def expect_whole(clients, version, own):
    mq = LogClients(clients.address, clients.config, own)
    facts = json.loads((FIXTURES / version / "facts.json").read_text())
    assert {entry["name"]: entry["id"] for entry in mq.admin().logs()} == facts["ids"]
    for log, expected in MESSAGES.items():
        messages = mq.messages(log)
        assert [typed(m.topic, m.data, m.headers) for m in messages] == [
            typed(*each) for each in expected
        ]
        assert [m.timestamp for m in messages] == times_in(facts, log)
    with mq.reader(log="orders", consumer="billing") as reader:
        assert reader.receive(timeout=WAIT).offset == COMMITTED + 1
    if "jobs" in facts["ids"]:
        assert [job.reason for job in mq.dead_jobs(log="jobs")] == ["grüß"]
    return mq


@pytest.mark.parametrize(
    "version", [*(pytest.param(v, marks=pytest.mark.slow) for v in VERSIONS[:-1]), VERSIONS[-1]]
)
def test_its_logs_are_copied_and_outlive_it(make_cluster, own, version):
    cluster = make_cluster(2, in_process=True)
    broker = bring(cluster, version).start()
    admin = expect_whole(cluster.brokers[0], version, own).admin()
    for entry in admin.logs():
        assert entry["copies"] == 1
        admin.update_log(entry["name"], copies=3)
    cluster.await_in_sync(copies=3)
    broker.stop()
    mq = expect_whole(cluster.brokers[0], version, own)
    assert commit_row(mq, "events", BATCH, "second run") is False


def join_and_die(config, step):
    """The script of a broker that is killed before or after a change of its disk or of etcd."""
    steps = itertools.count()

    def perhaps_die():
        if next(steps) == step:
            say("killed")
            os.kill(os.getpid(), signal.SIGKILL)

    def on_disk(call):
        def mortal(*args, **options):
            perhaps_die()
            return call(*args, **options)

        return mortal

    async def swap(*args):
        perhaps_die()
        return await real_swap(*args)

    real_swap, Registry.swap = Registry.swap, swap
    os.fsync, os.replace = on_disk(os.fsync), on_disk(os.replace)
    with rbmq.Broker(config=config) as broker, rbmq.Admin(broker.address, timeout=WAIT) as admin:
        admin.logs()
        say("joined")
        os._exit(0)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_kill_at_any_step_leaves_a_directory_that_joins_whole(make_cluster, own, spawn):
    for step in itertools.count():
        cluster = make_cluster(0, in_process=True, cluster={"lease": 2})
        broker = bring(cluster, VERSIONS[-1])
        script = spawn(join_and_die, str(broker.write_config()), step)
        if script.hear() == "joined":
            break
        script.kill()
        expect_whole(broker.start(), VERSIONS[-1], own)
        broker.stop()
    assert step > 20


def test_a_log_whose_name_the_cluster_has_is_refused_and_left_as_it_is(make_cluster, own):
    cluster = make_cluster(1, in_process=True)
    cluster.admin().create_log("orders", ["elsewhere"], copies=1)
    broker = bring(cluster, VERSIONS[-1])
    with pytest.raises(rbmq.LogError, match=r"cannot bring .*orders into the cluster"):
        broker.start()
    cluster.brokers.remove(broker)
    assert [each["name"] for each in cluster.admin().logs()] == ["orders"]
    assert len(cluster.status()["brokers"]) == 1
    alone = rbmq.Config(broker={"data_dir": str(broker.data_dir)})
    lone = own(rbmq.Broker("127.0.0.1:0", config=alone))
    expect_whole(LogClients(lone.address, alone, own), VERSIONS[-1], own)
