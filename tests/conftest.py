"""Options, markers and fixtures: which tests run, over which transports, and in which process."""

import functools
import importlib.util
import ipaddress
import itertools
import json
import os
import signal
from pathlib import Path

import hypothesis
import pytest

from examples import local_cluster
from examples.local_cluster import Etcd
from rocketnet import TransportUnavailable
from rocketnet._core import rdma_addresses
from tests.support.certificates import Authority
from tests.support.children import Children
from tests.support.clusters import Cluster
from tests.support.owner import Owner
from tests.support.spark_home import make_spark_home

# For the tests, TLS is a transport of its own.
TRANSPORTS = ["tcp", "tls", "shm", "rdma"]
WITHOUT_A_DEVICE = ["tcp", "tls", "shm"]

MARKERS = {
    "slow": "is left to `make test-all`",
    "every_transport": "differs by transport, so `make test` runs it over TLS and shm too; "
    "without this, or if it is heavy, a test is slow on all but TCP",
    "tcp_only": "is about TCP itself (proxies, raw sockets, ::1); deselected on other transports",
    "tls_only": "is about TLS itself; deselected on other transports",
    "shm_only": "is about shared memory itself; deselected on other transports",
    "rdma_only": "is about RDMA itself; deselected on other transports",
    "alone": "reads counters of the whole device or spins, so no other test may run beside it",
    "heavy": "moves a gibibyte or more, or restarts brokers",
    "slow_start": "is a variant whose children are too slow to start under emulation",
    "memory_figures": "measures memory, which a sanitizer's own bookkeeping distorts",
    "races_by_design": "reads bytes that may be overwritten, which ThreadSanitizer rightly reports",
    "sleeps_soundly": "allows no wake-up, and ThreadSanitizer's own thread has ten a second",
    "forks": "forks a process that has threads, which ThreadSanitizer does not support",
}

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.register_profile(
    "emulated", hypothesis.settings.get_profile("seeded"), max_examples=15
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--transport",
        action="append",
        choices=TRANSPORTS,
        help="run over this transport; may be repeated; tests that need none go with tcp "
        f"(default: {', '.join(WITHOUT_A_DEVICE)})",
    )
    parser.addoption(
        "--listen-host",
        help="the address of this machine on which tests listen "
        "(default: on loopback, or with --transport rdma that of an RDMA device)",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Once a test has loaded gRPC, it would take part in every fork of the tests that follow.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    if not config.option.listen_host:
        on_device = "rdma" in chosen_transports(config)
        config.option.listen_host = address_of_a_device() if on_device else own_loopback()
    # On shared memory, the port alone names a listener.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    local_cluster.PORTS = local_cluster.PORTS[worker_number() :: workers]
    # A shell starts background jobs with SIGINT ignored. The programs that tests interrupt would
    # inherit that, but they do not inherit a handler.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda _number, _frame: None)


def address_of_a_device():
    try:
        return rdma_addresses()[0]
    except (TransportUnavailable, IndexError) as error:
        raise pytest.UsageError(
            f"no RDMA device has an address here ({error}); tools/test-rdma brings its own"
        ) from None


def pytest_xdist_auto_num_workers():
    """Tests wait about as much as they compute, so two workers share each core."""
    return min(16, int(os.environ.get("WORKERS") or 2 * len(os.sched_getaffinity(0))))


def own_loopback():
    """An address for each xdist worker, so that none takes the port of a broker that restarts."""
    return f"127.0.0.{2 + worker_number()}"


def worker_number():
    return int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))


def chosen_transports(config):
    return config.getoption("transport") or WITHOUT_A_DEVICE


def is_quick_over(transport, test):
    marked = test.get_closest_marker
    if transport == "tcp" or marked(f"{transport}_only"):
        return True
    return marked("every_transport") and not marked("heavy")


def pytest_generate_tests(metafunc):
    if "carrier" in metafunc.fixturenames:
        carriers = [
            name
            if is_quick_over(name, metafunc.definition)
            else pytest.param(name, marks=pytest.mark.slow)
            for name in chosen_transports(metafunc.config)
        ]
        metafunc.parametrize("carrier", carriers, indirect=True, scope="session")


def applies(item):
    """A test that needs no transport goes with TCP, so that one run for each repeats nothing."""
    only = {name for name in TRANSPORTS if item.get_closest_marker(f"{name}_only")}
    if "carrier" in item.fixturenames:
        return item.callspec.params["carrier"] in (only or TRANSPORTS)
    return not (only or {"tcp"}).isdisjoint(chosen_transports(item.config))


def runs_over_rdma(item):
    if "carrier" in item.fixturenames:
        return item.callspec.params["carrier"] == "rdma"
    return item.get_closest_marker("rdma_only") is not None


def pytest_itemcollected(item):
    # One worker runs them all, so Spark starts once.
    if "spark" in item.fixturenames:
        item.add_marker(pytest.mark.xdist_group("spark"))


def pytest_collection_modifyitems(config, items):
    if deselected := [item for item in items if not applies(item)]:
        config.hook.pytest_deselected(items=deselected)
        items[:] = filter(applies, items)


def forbid_skipping(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"an RDMA test may not be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return forbid_skipping(report) if runs_over_rdma(item) else report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return forbid_skipping(report) if "rdma" in chosen_transports(collector.config) else report


@pytest.fixture(scope="session")
def carrier(request):
    return request.param


@pytest.fixture(scope="session")
def active_transport(carrier):
    """What a config calls it."""
    return "tcp" if carrier == "tls" else carrier


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def listen(pytestconfig):
    """An address on which to listen, with the port left to the system."""
    return f"{pytestconfig.option.listen_host}:0"


@pytest.fixture(scope="session")
def make_config(carrier, active_transport, request, tmp_path_factory):
    """Writes a config file for the transport under test. A dict stands for a TOML table."""
    folder = tmp_path_factory.mktemp("configs")
    numbers = itertools.count()
    basics = {"transport": active_transport}
    is_exposed = not ipaddress.ip_address(request.config.option.listen_host).is_loopback
    if carrier == "tls":
        names = request.config.option.listen_host, "127.0.0.1", "::1", "localhost"
        basics["tls"] = request.getfixturevalue("authority").issue(*names)

    def write(**settings):
        keys = {"broker.anonymous": True} if is_exposed else {}
        for key, value in (basics | settings).items():
            if isinstance(value, dict):
                keys.update({f"{key}.{inner}": item for inner, item in value.items()})
            else:
                keys[key] = value
        path = folder / f"{next(numbers)}.toml"
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        return path

    return write


@pytest.fixture(scope="session")
def config(make_config):
    """The path of a config file that names the transport under test, and nothing else."""
    return make_config()


@pytest.fixture
def own():
    """`own(thing)` returns the thing, and closes it when the test ends."""
    with Owner() as owner:
        yield owner


@pytest.fixture
def spawn(config, tmp_path):
    """`spawn(function, *args)` runs the function as a script in a new interpreter."""
    with Children(tmp_path, config) as children:
        yield children.spawn


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """Tests share it, each cluster under a name of its own. One that harms etcd starts another."""
    # A lone member has nobody to hear from, and would wait a second before it elects itself.
    quick = {"heartbeat-interval": "20", "election-timeout": "200"}
    with Etcd(tmp_path_factory.mktemp("etcd"), options=quick) as server:
        yield server.start()


@pytest.fixture(scope="session")
def start_cluster(etcd, config, pytestconfig, tmp_path_factory):
    """As `make_cluster`, for a fixture of a wider scope, which passes an `Owner` of its own."""

    def start(own, count=3, in_process=False, etcd=etcd, **settings):
        folder, host = tmp_path_factory.mktemp("cluster"), pytestconfig.option.listen_host
        return Cluster(folder, etcd, config, own, host, in_process, **settings).start(count)

    return start


@pytest.fixture
def make_cluster(start_cluster, own):
    """`make_cluster(count=3, in_process=False, etcd=etcd, **config)` is a running `Cluster`."""
    return functools.partial(start_cluster, own)


@pytest.fixture(scope="session", autouse=True)
def _spark_home(tmp_path_factory):
    """For every Spark that a test starts, in its own process or in another."""
    if pyspark := importlib.util.find_spec("pyspark"):
        home = make_spark_home(tmp_path_factory.mktemp("spark"), Path(pyspark.origin).parent)
        os.environ["SPARK_HOME"] = str(home)


@pytest.fixture(scope="session")
def spark():
    from examples.local_spark import start_spark  # Slow to load, and most tests do without.

    with start_spark("tests", cores=2) as session:
        session.conf.set("spark.sql.shuffle.partitions", "2")
        session.conf.set("spark.sql.session.timeZone", "America/New_York")
        yield session
