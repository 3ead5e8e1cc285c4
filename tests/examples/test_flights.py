import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.users import token, user_keys

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False
    )


def table_row(output, pattern):
    (row,) = re.findall(rf" {re.escape(pattern)} +([\d,]+) +([\d,]+) +([\d,]+)", output)
    return [int(number.replace(",", "")) for number in row]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_delivers_every_flight_of_2013(
    make_config, listen, carrier, tmp_path, monkeypatch
):
    users = {}
    if carrier == "tls":
        users = user_keys(tmp_path, demo={"publish": ["flights.>"], "subscribe": ["flights.>"]})
        monkeypatch.setenv("RBMQ_TOKEN", token("demo"))
    config = make_config(broker={"listen": listen, **users})
    demo = python("-m", "examples.flights", "--config", config)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    # These were counted with pandas, so they check Spark's reading of the files as well.
    assert table_row(demo.stdout, "flights.>") == [336_776, 26_581, 350_217_607]
    assert table_row(demo.stdout, "flights.EWR.*")[0] == 120_835
    assert table_row(demo.stdout, "flights.JFK.*")[0] == 111_279
    assert table_row(demo.stdout, "flights.LGA.*")[0] == 104_662
    assert table_row(demo.stdout, "flights.EWR.UA")[0] == 46_087
    assert "Traceback" not in demo.stderr


WITH_A_WRONG_PATTERN = """
from examples.flights import __main__ as demo, source, subscriber

source.write_files = lambda folder: (folder / "1.csv").write_text(
    "header\\n,UA,1,EWR,IAH,61,0,1400\\n,B6,2,JFK,BOS,,,187\\n"
)
subscriber.SUBSCRIPTIONS[:] = [subscriber.Subscription("all", "flights.JFK.*", "true")]
demo.exit_after(demo.main)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_fails_when_a_flight_does_not_arrive():
    demo = python("-c", WITH_A_WRONG_PATTERN)
    assert demo.returncode == 1
    assert "FAILED" in demo.stdout, demo.stderr
    assert table_row(demo.stdout, "flights.JFK.*") == [1, 0, 187]
    assert table_row(demo.stdout, "in the source") == [2, 1, 1587]


def test_the_demo_names_a_mistake_in_its_config(tmp_path):
    path = tmp_path / "my config.toml"
    path.write_text('transprot = "tcp"')
    demo = python("-m", "examples.flights", "--config", path)
    assert demo.returncode == 1
    assert re.fullmatch(r"error: .*my config\.toml.*'transprot'.*\n", demo.stderr)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_on_a_cluster_delivers_every_flight_once_though_the_leader_is_killed():
    demo = python("-m", "examples.flights", "--cluster")
    assert demo.returncode == 0, demo.stdout + demo.stderr
    killed = re.search(r"Killed the leader of shard 0, (\S+), at ([\d,]+) flights", demo.stdout)
    leader = re.search(r"The log has 336,776 flights, and (\S+) leads shard 0", demo.stdout)
    assert 0 < int(killed[2].replace(",", "")) < 336_776
    assert killed[1] != leader[1]
    assert table_row(demo.stdout, "flights.>") == [336_776, 26_581, 350_217_607]
    assert table_row(demo.stdout, "flights.EWR.UA")[0] == 46_087
    assert "Traceback" not in demo.stderr


def test_the_demo_on_a_cluster_takes_no_config():
    demo = python("-m", "examples.flights", "--cluster", "--config", "configs/shm.toml")
    assert (demo.returncode, demo.stdout) == (2, "")
    assert "leave --config out" in demo.stderr
