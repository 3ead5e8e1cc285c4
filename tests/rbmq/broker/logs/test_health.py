import socket

import pytest

from tests.support.monitoring import get, scrape
from tests.support.waiting import until

pytestmark = pytest.mark.tcp_only


def answer_about_a_log(address):
    """A control plane that is slow to answer gives a 503 too."""
    status, reason = get(address, "/healthz")
    return (status, reason) if "the log" in reason else None


def test_a_log_that_cannot_write_fails_the_health_check_until_it_can(disk, make_killable):
    # Bound, but not listening: nobody else is given the port, and the broker may share it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        mq = make_killable(metrics=address)
    with disk.suffering("full disk"):
        mq.publisher().publish("t", b"kept")
        status, reason = until(lambda: answer_about_a_log(address))
        assert status == 503
        assert "the log 't' is in trouble" in reason
        assert "No space left on device" in reason
        assert scrape(address)["rbmq_log_troubled"] == {("t",): 1}
    until(lambda: get(address, "/healthz") == (200, "ok\n"))
