"""tools/setup, on a copy whose path holds only the commands that a test allows it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SETUP = Path(__file__).parents[1] / "tools" / "setup"
BASICS = "bash cut dirname find mkdir rm sha256sum sort touch uname xargs"


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my checkout"
    for name in ("tools", "cext", "rocketnet", "rocketbufs", "rbmq", "bin"):
        (folder / name).mkdir(parents=True)
    for name in ("cext/ring.c", "setup.py", "pyproject.toml"):
        (folder / name).touch()
    shutil.copy(SETUP, folder / "tools")
    for command in BASICS.split():
        (folder / "bin" / command).symlink_to(shutil.which(command))
    (folder / "bin" / "python3").symlink_to(Path(sys.executable).resolve())
    return folder


def setup(checkout, target, **environment):
    return subprocess.run(
        [checkout / "tools" / "setup", target],
        env={"PATH": str(checkout / "bin"), **environment},
        capture_output=True,
        text=True,
        check=False,
    )


def test_without_apt_it_lists_what_is_missing_and_changes_nothing(checkout):
    done = setup(checkout, "demo", JAVA_HOME=str(checkout / "no-java"))
    assert done.returncode == 1
    assert "- gcc" in done.stderr
    assert f"- Java 17 or later (JAVA_HOME is {checkout}/no-java" in done.stderr
    assert "- Python" not in done.stderr
    assert "your system's package manager" in done.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.slow
def test_it_builds_again_only_for_a_changed_source_new_rdma_headers_or_a_move(checkout):
    # With these two stand-ins on its path, Python "installs" the project in no time.
    stand_ins = checkout.parent / "stand-ins"
    stand_ins.mkdir()
    (stand_ins / "rocketnet.py").touch()
    (stand_ins / "pip.py").write_text("print('pip ran')")

    (stand_ins / "rdma").mkdir()
    header = stand_ins / "rdma" / "rdma_cma.h"
    header.write_text("#error not installed")
    paths = dict.fromkeys(["PYTHONPATH", "CPATH"], str(stand_ins))

    def builds(checkout):
        done = setup(checkout, "lint", CC=shutil.which("gcc"), **paths)
        assert done.returncode == 0, done.stderr
        return "pip ran" in done.stdout

    assert builds(checkout)
    (checkout / "cext" / "ring.c").touch()
    assert not builds(checkout)
    for text in ("int changed;", ""):
        (checkout / "cext" / "ring.c").write_text(text)
        assert builds(checkout)
    for name in ("rbmq/stream.pyx", "rocketnet/link.pxd"):
        (checkout / name).touch()
        assert builds(checkout)
    (checkout / "rbmq/session.py").touch()
    assert not builds(checkout)
    (checkout / "setup.py").write_text("# changed")
    assert builds(checkout)
    header.write_text("")
    assert builds(checkout)
    assert not builds(checkout)
    assert builds(checkout.rename(checkout.parent / "moved"))


def with_apt(checkout, target, lacking="nothing"):
    """What it says, and asks of apt and systemd, on a release that offers all but `lacking`."""
    stand_ins = {
        "apt-get": 'echo "apt-get $*" >&2',
        "apt-cache": f"case $2 in *{lacking}*) ;; *) echo 'Candidate: 1' ;; esac",
        "systemctl": 'echo "systemctl $*" >&2',
        "sudo": '"$@"',
    }
    for name, body in stand_ins.items():
        (checkout / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (checkout / "bin" / name).chmod(0o755)
    (checkout / "bin" / "env").symlink_to(shutil.which("env"))
    # The script looks in /usr/sbin too, where this machine's own servers are.
    script = checkout / "tools" / "setup"
    script.write_text(script.read_text().replace("PATH=$PATH:/usr/sbin", ""))
    return setup(checkout, target).stderr


@pytest.mark.parametrize(
    ("lacking", "package"), [("nothing", "promtool"), ("promtool", "prometheus")]
)
def test_promtool_comes_alone_where_it_can_and_never_with_a_service(checkout, lacking, package):
    said = with_apt(checkout, "test", lacking)
    assert re.findall(r"apt-get .* install .* (prom\w+)", said) == [package]
    assert bool(re.search(r"systemctl --quiet disable .*prom", said)) == (package == "prometheus")


def test_bench_installs_rabbitmq_and_leaves_neither_it_nor_epmd_as_a_service(checkout):
    said = with_apt(checkout, "bench")
    assert re.search(r"apt-get .* install .* rabbitmq-server", said)
    assert re.search(r"systemctl --quiet disable .*rabbitmq-server epmd.socket epmd.service", said)


@pytest.mark.parametrize("target", ["test", "cluster"])
def test_etcd_is_installed_and_not_left_as_a_service(checkout, target):
    said = with_apt(checkout, target)
    assert re.search(r"apt-get .* install .* etcd-server", said)
    assert re.search(r"systemctl --quiet disable etcd\b(?!-)", said)


def test_the_slow_tests_get_the_model_checker_and_the_tools_that_cut_networks(checkout):
    said = with_apt(checkout, "slow")
    assert re.search(r"apt-get .* install .* iproute2 .* nftables .* spin ", said)
