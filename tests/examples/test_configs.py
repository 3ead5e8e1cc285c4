import subprocess
from pathlib import Path

import pytest

import rbmq
from examples.certificates import make_certificates
from rocketbufs import Config
from tests.support.waiting import WAIT

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("name", "changes"),
    [("shm", {}), ("rdma", {"broker": {"listen": "0.0.0.0:7420"}})],
)
def test_a_config_differs_from_that_of_tcp_only_where_it_must(name, changes):
    assert Config.load(CONFIGS / f"{name}.toml") == Config(transport=name, **changes)
    tcp, other = ((CONFIGS / f"{each}.toml").read_text().splitlines() for each in ("tcp", name))
    assert sum(a != b for a, b in zip(tcp, other, strict=True)) == 1 + len(changes)


def test_systemd_accepts_the_unit():
    verdict = subprocess.run(
        ["systemd-analyze", "verify", CONFIGS / "rbmq.service"], capture_output=True, text=True
    )
    assert verdict.returncode == 0, verdict.stderr
    assert "rbmq.service" not in verdict.stdout + verdict.stderr
    assert "Type=notify" in (CONFIGS / "rbmq.service").read_text().splitlines()


def test_the_production_config_serves_its_users(tmp_path, caplog):
    text = (CONFIGS / "production.toml").read_text()
    config = tmp_path / "production.toml"
    config.write_text(text.replace("/var/lib/rbmq", "data").replace(":7421", ":0"))
    make_certificates(tmp_path)
    for user in ("shop", "billing", "operator"):
        (tmp_path / f"{user}.token").write_text(user)
    with rbmq.Broker("127.0.0.1:0", config=config) as broker:
        with rbmq.Publisher(broker.address, config=config, token="shop") as pub:
            pub.publish("orders.new", b"one")
        options = {"log": "orders", "start": 0, "config": config, "token": "billing"}
        with rbmq.Subscriber(broker.address, "orders.>", **options) as sub:
            assert sub.receive(WAIT).data == b"one"
        with rbmq.Admin(broker.address, config=config, token="operator") as admin:
            assert admin.logs()[0]["next_offset"] == 1
    assert caplog.text == ""
