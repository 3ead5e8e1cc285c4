"""What importing gives, and what it leaves alone."""

import logging
import sys

import pytest

import rbmq
import rocketbufs
import rocketnet
from tests.support.children import say
from tests.support.resources import holdings

HEAVY = ["pyarrow", "numpy", "pandas", "pyspark", "typer", "click", "rich", "uvloop", "asyncio"]


@pytest.mark.parametrize(
    ("name", "built_in"),
    [
        ("ConfigError", ValueError),
        ("MessageTooLarge", ValueError),
        ("InvalidTopic", ValueError),
        ("ConnectionLost", ConnectionError),
        ("TransportUnavailable", ConnectionError),
        ("NotAuthorized", PermissionError),
        ("BufferFull", BlockingIOError),
        ("Closed", Exception),
        ("InvalidFilter", ValueError),
        ("LogError", Exception),
        ("NoResponders", Exception),
        ("Error", Exception),
    ],
)
def test_each_error_is_one_class_that_derives_from_error_and_a_built_in(name, built_in):
    error = getattr(rbmq, name)
    assert error is getattr(rocketbufs, name)
    assert issubclass(error, rocketbufs.Error)
    assert issubclass(error, built_in)
    assert name in rbmq.__all__


@pytest.mark.parametrize("name", ["Config", "Connection", "Listener"])
def test_rocketbufs_exports_the_names_of_rocketnet(name):
    assert getattr(rocketbufs, name) is getattr(rocketnet, name)
    assert name in rocketbufs.__all__


@pytest.mark.parametrize("package", [rocketnet, rocketbufs, rbmq])
def test_every_exported_name_exists(package):
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


@pytest.mark.parametrize("name", ["rocketnet", "rocketbufs", "rbmq", "rbmq.broker"])
def test_a_log_line_is_short_and_harmless_whatever_the_handler(caplog, name):
    logging.getLogger(name).warning("the log %s is damaged", "\x9b\u202e" + "x" * 60_000)
    (line,) = caplog.messages
    assert line.startswith(r"the log \x9b\u202exxx")
    assert line.endswith("xxx is damaged")
    assert len(line) < 2000


def test_importing_loads_nothing_heavy_starts_nothing_and_configures_no_logging(spawn):
    def report():
        loaded = [name for name in HEAVY if name in sys.modules]
        say((loaded, holdings()["threads"], logging.root.handlers, rbmq.__file__))

    child = spawn(report)
    assert child.hear() == ([], 1, [], rbmq.__file__)
    child.ends_cleanly()


def test_clients_need_no_pyarrow_and_the_arrow_calls_name_the_extra(mq, spawn):
    def without_pyarrow(address):
        sys.modules["pyarrow"] = None
        with rbmq.Subscriber(address, "t") as sub, rbmq.Publisher(address) as pub:
            pub.publish("t", b"kept")
            try:
                sub.receive_arrow()
            except ImportError as error:
                say(str(error))
            say(sub.receive().data)

    child = spawn(without_pyarrow, mq.address)
    assert "`arrow` extra" in child.hear()
    assert child.hear() == b"kept"
