"""The publishers that a worker keeps. Spark has no part in this, so these tests are the worker."""

import os

import pytest

import rbmq
from rocketnet import Config
from spark_connector._publishers import MAX_IDLE, Destination, borrow_publisher
from tests.support.children import pause, say
from tests.support.waiting import until

pytestmark = pytest.mark.tcp_only


def run_task(address, name=None):
    with borrow_publisher(Destination(address, Config(), name)) as publisher:
        publisher.publish("t", b"row")
    return publisher


def keep_two_publishers(address):
    first, other, again = run_task(address), run_task(address, "other"), run_task(address)
    say((again is first, other is first))


def test_tasks_share_a_publisher_only_if_their_destinations_are_equal(broker, spawn):
    assert spawn(keep_two_publishers, broker.address).hear() == (True, False)


def fail_a_task(address):
    try:
        with borrow_publisher(Destination(address, Config(), None)) as failed:
            raise KeyError("the task's own error")
    except KeyError:
        say(run_task(address) is failed)
    try:
        failed.publish("t", b"")
    except rbmq.Closed:
        say("closed")


def test_the_publisher_of_a_failed_task_is_closed_and_replaced(broker, spawn):
    worker = spawn(fail_a_task, broker.address)
    assert (worker.hear(), worker.hear()) == (False, "closed")


def run_tasks_around_a_fork(address):
    before = run_task(address)
    if os.fork() == 0:
        say(run_task(address) is before)
        os._exit(0)
    os.wait()
    say(run_task(address) is before)


@pytest.mark.forks
def test_a_forked_child_connects_anew_and_the_parent_keeps_its_publisher(broker, arrived, spawn):
    worker = spawn(run_tasks_around_a_fork, broker.address)
    assert (worker.hear(), worker.hear()) == (False, True)
    assert len(arrived()) == 3


def run_tasks_for_many_writers(address):
    for number in range(MAX_IDLE + 3):
        run_task(address, str(number))
    say("done")
    pause()


def test_a_worker_keeps_only_its_most_recent_publishers(broker, spawn):
    assert spawn(run_tasks_for_many_writers, broker.address).hear() == "done"
    until(lambda: len(broker.stats()["publishers"]) == MAX_IDLE)
    assert {int(p["name"]) for p in broker.stats()["publishers"]} == set(range(3, MAX_IDLE + 3))
