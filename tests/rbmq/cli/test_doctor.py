import sys
import types

import pytest

import rbmq
import rocketbufs
from rbmq.cli._doctor import devices, rdma
from rbmq.cli._doctor.checkup import examine_on_loopback
from rocketnet import Config, _locked_memory
from tests.support.users import user_keys

CLIENT_NEEDS = (384 << 10) + 2 * ((512 << 10) + (256 << 10))
WITHOUT_THE_MODULE = "import sys; sys.modules['rocketnet._verbs'] = None"
# Root may lock any amount, until it gives up its capabilities.
WITH_A_LIMIT = """
import ctypes, resource
resource.setrlimit(resource.RLIMIT_MEMLOCK, ({0}, {0}))
header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert ctypes.CDLL(None).capset(header, none) == 0
"""


@pytest.fixture
def doctor(start):
    """`doctor(config)` gives the exit status and the report."""

    def doctor(config, **options):
        status, out, _ = start("doctor", "--config", config, **options).finish()
        return status, out.decode()

    return doctor


@pytest.mark.every_transport
def test_it_reports_on_every_transport_and_exits_0_if_the_chosen_one_works(start, carrier):
    status, out, err = start("doctor").finish()
    lines = out.decode().splitlines()
    assert (status, err) == (0, "")
    assert lines[:2] == ["tcp: built, and works", "shm: built, and works"]
    assert lines[2].startswith("rdma: ")
    assert "tls: built" in lines
    choice = "tcp with TLS" if carrier == "tls" else carrier
    assert lines[-1] == f"The config chooses {choice}, which works here."


@pytest.mark.tcp_only
def test_it_leaves_alone_the_running_broker_whose_config_it_is_given(
    doctor, own, listen, make_config, tmp_path
):
    settings = {"data_dir": str(tmp_path / "data"), **user_keys(tmp_path, etl={})}
    running = own(rbmq.Broker(listen, config=make_config(broker=settings | {"metrics": listen})))
    config = make_config(broker=settings | {"metrics": running.metrics_address})
    before = running.stats()
    status, out = doctor(config)
    assert (status, out.splitlines()[-1]) == (0, "The config chooses tcp, which works here.")
    assert running.stats() == before


@pytest.mark.tls_only
@pytest.mark.parametrize(
    ("transport", "files", "expected", "said"),
    [
        ("tcp", {}, 0, ".pem load\n"),
        ("tcp", {"cert": None, "key": None}, 0, "not set; only a broker"),
        ("tcp", {"key": None}, 0, "set both cert and key"),
        ("tcp", {"key": __file__}, 1, "fault:"),
        ("tcp", {"ca": "missing.pem"}, 1, "tls.ca: cannot read"),
        ("shm", {}, 1, "shm is never encrypted, so clients refuse it"),
    ],
)
def test_it_loads_the_files_of_tls_and_fails_if_a_client_would(
    doctor, make_config, authority, transport, files, expected, said
):
    table = {key: path for key, path in (authority.issue("elsewhere") | files).items() if path}
    config = make_config(transport=transport, tls=table)
    status, out = doctor(config)
    assert status == expected
    assert said in out.partition("\ntls: built")[2]


@pytest.mark.tcp_only
@pytest.mark.parametrize(("settings", "expected"), [({}, 0), ({"tls": {"ca": "ca.pem"}}, 1)])
def test_a_build_without_tls_fails_only_a_config_that_asks_for_it(
    doctor, make_config, settings, expected
):
    prelude = "import sys; sys.modules['rocketnet._openssl'] = None"
    status, out = doctor(make_config(**settings), prelude=prelude)
    assert status == expected
    assert "tls: not built" in out
    assert "libssl-dev" in out


@pytest.mark.tcp_only
@pytest.mark.parametrize(("transport", "expected"), [("tcp", 0), ("rdma", 1)])
def test_a_module_that_was_not_built_fails_only_a_config_that_chooses_it(
    doctor, make_config, transport, expected
):
    config = make_config(transport=transport, broker={"transports": ["tcp", "rdma"]})
    status, out = doctor(config, prelude=WITHOUT_THE_MODULE)
    assert status == expected
    assert "rdma: not built" in out
    assert "install libibverbs-dev and librdmacm-dev" in out
    assert "A broker cannot serve rdma here" in out


@pytest.mark.shm_only
def test_a_transport_whose_round_trip_fails_does_not_work(doctor, make_config):
    too_little = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))"
    status, out = doctor(make_config(buffer_size="1GiB"), prelude=too_little)
    assert status == 1
    assert "shm: built, but does not work" in out
    assert "ulimit -v" in out


def test_a_message_that_arrives_changed_is_a_fault(monkeypatch):
    monkeypatch.setattr(rocketbufs.RIn, "receive", lambda *_: (1, b""))
    checkup = examine_on_loopback("tcp", Config())
    assert not checkup.works
    assert ("fault", "the round trip failed: the message arrived changed") in checkup.findings


@pytest.mark.rdma_only
def test_it_lists_the_device_and_warns_of_a_loopback_listen_address(start, listen):
    host = listen.removesuffix(":0")
    status, out, _ = start("doctor").finish()
    report = out.decode()
    assert status == 0
    assert "rdma: built, and works" in report
    assert any(" port " in line and "ACTIVE" in line for line in report.splitlines())
    assert any("addresses:" in line and host in line for line in report.splitlines())
    assert "cannot listen on 127.0.0.1:7420" in report


@pytest.mark.rdma_only
@pytest.mark.parametrize(
    ("limit", "expected", "who"),
    [(1 << 20, 1, "a subscriber or a broker"), (4 << 20, 0, "a broker")],
)
def test_its_verdict_on_locked_memory_is_what_a_client_meets(
    start, doctor, broker, make_config, limit, expected, who
):
    config, prelude = make_config(buffer_size="1MiB"), WITH_A_LIMIT.format(limit)
    status, out = doctor(config, prelude=prelude)
    assert status == expected
    assert f"the limit is {limit // 1024:,} KiB; a client needs 2,944 KiB" in out
    assert f"too low for {who}" in out
    assert "ulimit -l unlimited" in out
    client = start("sub", "t", "--config", config, prelude=prelude)
    assert ("locked memory" if expected else "subscribed") in client.err_line()


class Machine:
    """The files and the module of a machine with a card, for faults that no test can cause."""

    def __init__(self, root):
        self.root = root
        self.drivers, self.hosts, self.limit = {"mlx5_0": None}, [], None
        self.write("dev", {"uverbs0": "", "rdma_cm": ""})

    def write(self, folder, files):
        for name, text in files.items():
            path = self.root / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    def add_port(self, number, state, link_layer, files=()):
        files = {"state": state, "link_layer": link_layer, **dict(files)}
        self.write(f"sys/mlx5_0/ports/{number}", files)

    def report(self):
        checkup = rdma.examine_rdma(Config())
        assert checkup.verdict == "built, but does not work"
        labels = [label for label, _ in checkup.findings]
        assert labels.count("fault") == labels.count("fix") > 0
        return "\n".join(text for _, text in checkup.findings)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    verbs = types.SimpleNamespace(list_devices=lambda: machine.drivers)
    monkeypatch.setitem(sys.modules, "rocketnet._verbs", verbs)
    monkeypatch.setattr(devices, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(rdma, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(rdma, "rdma_addresses", lambda: machine.hosts)
    for module in (rdma, _locked_memory):
        monkeypatch.setattr(module, "locked_memory_limit", lambda: machine.limit)
    return machine


def test_no_device_points_to_the_driver_and_to_soft_roce(machine):
    assert "rdma link add" in machine.report()


def test_a_roce_port_shows_its_interface_and_addresses_and_how_to_bring_it_up(machine):
    gids = ["fe80::1", "::ffff:c000:0207", "::ffff:c000:0207", "::", "2001:db8::7", "::"]
    files = {f"gids/{index}": gid for index, gid in enumerate(gids)}
    machine.add_port(1, "1: DOWN", "Ethernet", files | {"gid_attrs/ndevs/0": "eth2"})
    report = machine.report()
    assert "mlx5_0 port 1: DOWN, Ethernet, eth2, 192.0.2.7, 2001:db8::7\n" in report
    assert "ip link set eth2 up" in report


def test_an_infiniband_port_needs_a_subnet_manager_and_an_address(machine):
    machine.add_port(2, "2: INIT", "InfiniBand", {"gids/0": "fec0::2:c903:31:78f2"})
    machine.write("sys/mlx5_0/device/net", {"ib0/dev_port": 0, "ib1/dev_port": 1})
    report = machine.report()
    assert "mlx5_0 port 2: INIT, InfiniBand, ib1\n" in report
    assert "opensm" in report
    assert "ip address add" in report


@pytest.mark.parametrize(("file", "module"), [("uverbs0", "ib_uverbs"), ("rdma_cm", "rdma_ucm")])
def test_a_missing_device_file_names_its_kernel_module(machine, file, module):
    machine.add_port(1, "4: ACTIVE", "Ethernet")
    (machine.root / "dev" / file).unlink()
    assert f"modprobe {module}" in machine.report()


def test_a_device_that_libibverbs_does_not_see_needs_its_provider(machine):
    machine.add_port(1, "4: ACTIVE", "Ethernet")
    machine.drivers = {}
    assert "ibverbs-providers" in machine.report()


@pytest.mark.parametrize(
    ("limit", "faults"),
    [
        (CLIENT_NEEDS - 1, ["a subscriber or a broker"]),
        (CLIENT_NEEDS, ["a broker, though enough for a client"]),
        (2 * CLIENT_NEEDS, []),
    ],
)
def test_the_limit_is_held_against_what_the_config_needs(machine, limit, faults):
    machine.limit = limit
    lines = machine.report().splitlines()
    assert [line.partition("too low for ")[2] for line in lines if "too low" in line] == faults


@pytest.mark.parametrize(("limit", "needs"), [(8 << 20, "1,920"), (32 << 20, "9,088")])
def test_the_default_buffer_size_gives_way_to_a_low_limit(machine, limit, needs):
    machine.limit = limit
    report = machine.report()
    assert f"a client needs {needs} KiB" in report
    assert ("512 KiB, because locked memory is scarce" in report) == (limit < 32 << 20)
    assert "too low" not in report


def test_a_device_that_lacks_verbs_is_a_fault_and_no_address_is_asked_for(machine):
    machine.add_port(1, "4: ACTIVE", "Ethernet")
    machine.drivers = {"siw0": "siw0 is an iWARP device"}
    report = machine.report()
    assert "siw0 is an iWARP device\nswitch the card to RoCE" in report
    assert "ip address add" not in report
