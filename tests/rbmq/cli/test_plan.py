import json
import os
import signal
import socket
import tempfile
from pathlib import Path

import msgspec
import psutil
import pytest

from tests.rbmq.cli.test_bench import is_running
from tests.rbmq.plan.given import COSTS
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only

BRIEFLY = {"rbmq._plan.calibration._REPEATS": 1, "rbmq._plan.calibration._SECONDS_PER_FLOOD": 0}


@pytest.fixture
def saved(tmp_path):
    """`saved(**changes)` is a file with the given costs."""

    def saved(**changes):
        path = tmp_path / "costs.json"
        path.write_bytes(msgspec.json.encode({"costs": msgspec.structs.replace(COSTS, **changes)}))
        return path

    return saved


@pytest.fixture
def plan(run, saved):
    """Runs the command on the given costs. A later option replaces an earlier one."""
    return lambda *options, **changes: run(
        "plan", "--rate=100k", "--size=104", "--costs", saved(**changes), *options
    )


@pytest.fixture
def disk():
    """An empty folder that is not in memory, as `tmp_path` may be."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.mark.parametrize(
    ("option", "spellings", "value"),
    [
        ("rate", ["50000", "50,000", "50_000", "5e4", "50k", "50K/s", " 50 k / S "], 50_000),
        ("rate", ["0.05M", "50k msg/s", "50000 messages/sec", "3M/min", "180M/h"], 50_000),
        ("rate", ["5.2MB/s", "5.2 MB", "312MB/min"], 50_000),
        ("rate", ["0.5", ".5/s", "43,200/day"], 0.5),
        ("size", ["2048", "2KiB", "2 kib"], 2048),
        ("network", ["1Gbit/s", "1 Gbps", "1Gb/s", "1gbit", "1000Mbit/s", "1GbE"], 125e6),
        ("network", ["125MB/s", "0.125 GB"], 125e6),
        ("headroom", ["30%", "30 %", "0.3"], 0.3),
        ("publishers", ["1100", "1,100", "1.1k"], 1100),
        ("retention", ["7d", "168h", "604800"], 604_800),
    ],
)
def test_a_quantity_is_read_as_people_type_it(plan, option, spellings, value):
    for text in spellings:
        status, out, err = plan("--json", "--log", f"--{option}", text)
        assert status == 0, err
        assert json.loads(out)["workload"][option] == pytest.approx(value), text


@pytest.mark.parametrize(
    ("options", "fan_out"),
    [
        ("--subscribers 5", 5),
        ("--subscribers 0", 0),
        ("--subscribers 5 --fan-out 1.5", 1.5),
        ("--subscribers 5 --subscriptions 100 --matches 0.5", 0.5),
        ("--subscribers 5 --subscriptions 100 --matches 20", 5),
    ],
)
def test_a_message_goes_to_every_subscriber_that_it_can_unless_told(plan, options, fan_out):
    assert json.loads(plan("--json", *options.split())[1])["workload"]["fan_out"] == fan_out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rate 0", "--rate: must be above 0"),
        ("--rate=-5", "--rate: expected a number"),
        ("--rate nan", "--rate: expected a number"),
        ("--rate 1e999", "--rate: must be"),
        ("--rate 1,5k", "--rate: expected a number"),
        ("--rate 0,500", "--rate: expected a number"),
        ("--rate 5m", "--rate: expected a number"),
        ("--rate 5/hr", "unknown period"),
        ("--rate 50Mb/s", "may mean bits"),
        ("--size 0", "--size: must be from 1B"),
        ("--size 4Ki", "KiB"),
        ("--size 65MiB", "max_message_size"),
        ("--publishers 0", "--publishers: must be from 1"),
        ("--publishers 1.5", "whole number"),
        ("--publishers 1e999", "whole number"),
        ("--subscribers 2 --fan-out 3", "--fan-out: must be from 0 to 2"),
        ("--subscriptions 5", "--matches"),
        ("--subscriptions 5 --matches 6", "--matches: must be from 0 to 5"),
        ("--subscriptions 5 --matches 1 --unindexed 6", "--unindexed: must be from 0 to 5"),
        ("--subscriptions 5 --matches 1 --subscribers 0", "--subscribers is 0"),
        ("--matches 1", "add --subscriptions"),
        ("--copies 3", "add --log"),
        ("--retention 1d", "add --log"),
        ("--log --copies 10", "--copies: must be from 1 to 9"),
        ("--log --disk .", "not both"),
        ("--network 10G", "bits or bytes"),
        ("--network 10", "bits or bytes"),
        ("--headroom 25", "0% to 99%"),
        ("--headroom 100%", "0% to 99%"),
        ("--transport udp", "--transport"),
        ("--transport shm", "measured without --transport shm"),
        ("--costs missing.json", "cannot read missing.json"),
    ],
)
def test_wrong_usage_exits_2_and_names_the_cause(plan, options, cause):
    status, out, err = plan(*options.split())
    assert (status, out) == (2, b"")
    assert cause in err


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"log": None}, "--log", "measured without --log"),
        ({"filters": None}, "--subscriptions 5 --matches 1", "measured without --subscriptions"),
        ({"transport": "shm"}, "--log --copies 3", "no other machine"),
        ({"transport": "\x1b[2J"}, "", "costs.transport"),
        ({"cores": 0}, "", "costs.cores"),
        ({"live": msgspec.structs.replace(COSTS.live, intake={})}, "", "costs.live.intake"),
        ({"live": msgspec.structs.replace(COSTS.live, efficiency={1: 0})}, "", "efficiency"),
    ],
)
def test_costs_that_do_not_serve_the_workload_are_refused(plan, changes, options, cause):
    status, out, err = plan(*options.split(), **changes)
    assert (status, out) == (2, b"")
    assert cause in err


@pytest.mark.parametrize("content", [b"", b"It needs 1 broker.", b"{}", b"\xff", b"[" * 100_000])
def test_a_file_that_is_no_plan_is_refused(plan, tmp_path, content):
    (tmp_path / "other").write_bytes(content)
    status, _, err = plan("--costs", tmp_path / "other")
    assert status == 2
    assert "is not what `plan --json` prints" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_its_own_json_gives_the_same_plan_again_however_it_is_saved(plan, tmp_path, encoding):
    options = ["--json", "--log", "--subscriptions=1k", "--matches=3"]
    _, out, _ = plan(*options)
    again = tmp_path / "again.json"
    again.write_text(json.dumps(json.loads(out), indent=2), encoding, newline="\r\n")
    assert plan(*options, "--costs", again) == (0, out, "")


def test_the_report_keeps_the_sizing_apart_from_this_machine(plan):
    options = "--rate 1M --publishers 120 --subscribers 120 --fan-out 1 --log --copies 3"
    status, out, _ = plan(*options.split())
    assert status == 0
    assert " ".join(out.decode().split()) == (
        "Brokers on machines like this one, with clients on other machines, for 1,000,000 "
        "messages/s of 104 B over tcp, with 25% headroom: "
        "It needs 8 brokers, and a log with --shards 8 --copies 3. The limit is a broker's disk. "
        "with 8 brokers use a publisher's process <1% a subscriber's process <1% "
        "a broker's CPU 18% a broker's network 6% a broker's disk 75% a broker's connections <1% "
        "One broker alone on such a machine, with 10 Gbit/s and no headroom, carries 500,000 "
        "messages/s. The limit is a broker's disk. "
        "Everything on this machine, where one broker and all the clients share 2 cores, reaches "
        "500,000 messages/s. The limit is a broker's disk."
    )


@pytest.mark.parametrize(
    ("options", "transport", "advice"),
    [
        ("--rate 1M", "tcp", "cannot help. The limit is a publisher's process. Spread the"),
        ("--rate 2M --publishers 9", "tcp", "among at least 2 subscribers"),
        ("--network 10Mbit/s", "tcp", "cannot help. The limit is a broker's network. All of"),
        ("--log --retention 3650d", "tcp", "at most 64 shards"),
        ("--subscribers 1G --fan-out 1", "tcp", "does not fit on 1,000 brokers"),
        ("--rate 2M --publishers 9 --subscribers 9", "shm", "with --transport tcp"),
        ("--subscriptions 10k --matches 100", "tcp", "it needs 3 slices"),
        ("--rate 1M --subscriptions 10k --matches 1", "tcp", "no number of slices is enough"),
    ],
)
def test_the_report_says_what_would_help(plan, options, transport, advice):
    status, out, _ = plan(*options.split(), transport=transport)
    assert status == 0
    assert advice in " ".join(out.decode().split())


@pytest.mark.parametrize(
    ("folder", "cause"), [("/dev/shm", "is in memory"), ("missing", "cannot write in missing")]
)
def test_a_folder_that_says_nothing_of_a_disk_is_refused_before_any_flood(run, folder, cause):
    status, out, err = run("plan", "--rate=1", "--size=1", "--log", "--disk", folder)
    assert (status, out) == (1, b"")
    assert cause in err
    assert "measuring" not in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_measurement_leaves_no_file_and_no_process(start, disk, number):
    stored_only = {
        "rbmq._plan.calibration._LIVE": [],
        "rbmq._plan.calibration._SECONDS_PER_FLOOD": 2 * WAIT,
    }
    options = ["--rate=1", "--size=1", "--log", "--disk", disk]
    command = start("plan", *options, constants=stored_only)
    until(lambda: any(name.endswith(".log") for _, _, names in os.walk(disk) for name in names))
    pids = [each.pid for each in psutil.Process(command.pid).children(recursive=True)]
    command.send_signal(number)
    assert command.finish()[:2] == (130, b"")
    assert not list(disk.iterdir())
    assert pids
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("arguments", "constants"),
    [
        (["plan", "--rate=1", "--size=1", "--log"], BRIEFLY),
        (["bench"], {"rbmq.cli._bench._REPEATS": 1, "rbmq.cli._bench._SECONDS_PER_RUN": 0.02}),
    ],
    ids=["plan", "bench"],
)
def test_a_running_brokers_config_lends_none_of_its_ports_files_or_cluster(
    start, make_config, tmp_path, arguments, constants
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        broker = {"listen": address, "nats": address, "metrics": address}
        broker |= {"data_dir": str(tmp_path / "data"), "max_message_size": "1KiB"}
        config = make_config(broker=broker, cluster={"etcd": [address]})
        status, _, err = start(*arguments, "--config", config, constants=constants).finish()
        assert status == 0, err
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):
            taken.accept()
    assert not (tmp_path / "data").exists()


@pytest.mark.slow
def test_the_real_command_measures_every_cost_and_can_plan_from_them_again(start, disk, tmp_path):
    options = ["--rate=1k", "--size=1kB", "--log", "--subscriptions=100", "--matches=2", "--json"]
    command = start("plan", *options, "--disk", disk)
    out, err = command.communicate(timeout=5 * WAIT)
    assert command.returncode == 0, err
    assert not list(disk.iterdir())
    planned = json.loads(out)
    assert list(planned) == ["workload", "this_machine", "one_broker", "sizing", "slices", "costs"]
    costs = planned["costs"]
    assert costs["cores"] == len(os.sched_getaffinity(0))
    assert None not in (costs["log"], costs["filters"], planned["slices"])
    (tmp_path / "plan.json").write_bytes(out)
    assert start("plan", *options, "--costs", tmp_path / "plan.json").finish() == (0, out, "")
