"""A broker whose clock is wrong by a year, and is then set right."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.readers import expect_stored, store
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only

MONTHS = timedelta(days=300)


def append(mq, *numbers):
    with mq.publisher() as pub:
        store(pub, numbers)


def first_from(mq, start):
    with mq.reader(start=start) as reader:
        return reader.receive(WAIT).offset


@pytest.mark.parametrize("restarts", [False, True])
def test_messages_after_a_clock_that_was_ahead_have_the_right_time(disk, make_killable, restarts):
    mq = make_killable()
    append(mq, 0)
    with disk.suffering("clock ahead"):
        append(mq, 1)
    if restarts:
        mq.crash()
    corrected = datetime.now(UTC)
    waiting = mq.reader(start=corrected)
    append(mq, 2)
    append(mq, 3)
    expect_stored(waiting, [2, 3])
    assert first_from(mq, corrected) == 2
    mq.crash()
    times = [message.timestamp for message in mq.messages()]
    assert times[0] <= corrected <= times[2] < times[3] <= datetime.now(UTC) < times[1] - MONTHS
    assert (first_from(mq, times[0]), first_from(mq, times[3])) == (0, 3)


@pytest.mark.parametrize("restarts", [False, True])
def test_messages_expire_whatever_their_time_says(disk, make_killable, log_config, restarts):
    mq = make_killable({"t": {"max_age": "200ms"}})
    with disk.suffering("clock ahead"):
        append(mq, 0)
    if restarts:
        mq.crash()
    until(lambda: mq.entry()["first_offset"] == 1)
    waiting = mq.reader(start=datetime.now(UTC))
    append(mq, 1)
    expect_stored(waiting, [1])
    until(lambda: mq.entry()["first_offset"] == 2)


@pytest.mark.parametrize("wrong", ["clock ahead", "clock behind"])
def test_a_wrong_clock_neither_expires_nor_hides_a_message(disk, make_killable, wrong):
    mq = make_killable({"t": {"max_age": "1d"}})
    began = datetime.now(UTC)
    running = mq.reader(start=began)
    append(mq, 0)
    with disk.suffering(wrong):
        append(mq, 1)
        append(mq, 2)
    append(mq, 3)
    expect_stored(running, range(4))
    mq.crash()
    append(mq, 4)
    expect_stored(running, [4])
    expect_stored(mq.reader(start=began), range(5))
