import socket
import subprocess
import sys
import tomllib

import pytest

from tests.support.snippets import ROOT

pytestmark = pytest.mark.tcp_only


@pytest.mark.parametrize(
    "subcommand",
    [
        "broker",
        "pub",
        "sub",
        "request",
        "top",
        "bench",
        "plan",
        "doctor",
        "log list",
        "log create",
        "log delete",
        "queue list",
        "queue dead",
        "queue redrive",
        "queue purge",
        "queue delete",
        "cluster status",
        "cluster remove",
    ],
)
def test_every_subcommand_has_help_and_takes_a_config(run, subcommand):
    status, out, _ = run(*subcommand.split(), "--help")
    assert status == 0
    assert b"--config" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Usage"),
        (["publish"], "publish"),
        (["pub", "a..b", "x"], "a..b"),
        (["pub", "a.*"], "a.*"),
        (["pub", b"\xff", "x"], "UTF-8"),
        (["pub", "t", "x", "--address", "localhost:http"], "port"),
        (["pub", "t", "--file", "missing.bin"], "missing.bin"),
        (["pub", "t", "x", "--file", "-"], "not both"),
        (["pub", "t", "x", "--header", "carrier"], "K=V"),
        (["pub", "t", "x", "--header", "carrier:=UA"], "carrier=UA"),
        (["pub", "t", "x", "--header", "n:=null"], "n:=null"),
        (["pub", "t", "x", "--header", f"n:={2**63}"], "64-bit"),
        (["pub", "t", "x", "--header", b"k=\xff"], "UTF-8"),
        (["pub", "t", "x", "--header", "n=1", "--header", "n:=2"], "twice"),
        (["pub"], "TOPIC"),
        (["pub", "t", "x", "--json"], "leave the MESSAGE out"),
        (["pub", "a.*", "--json"], "a.*"),
        (["sub"], "PATTERN"),
        (["sub", "a", "--json", "--raw"], "not both"),
        (["sub", "a", "--consumer", "c"], "add --log"),
        (["sub", "a", "--log", "l", "--consumer", ""], "cannot be empty"),
        (["sub", "a.>.b"], "a.>.b"),
        (["sub", "a", "--count", "0"], "--count"),
        (["sub", "a", "--on-slow", "wait"], "disconnect"),
        (["sub", "a", "--group", ""], "group"),
        (["request", "a.*", "x"], "a.*"),
        (["request", "a"], "MESSAGE"),
        (["broker", "--listen", "7420"], "127.0.0.1:7420"),
        (["bench", "--size", "4Ki"], "KiB"),
        (["bench", "--size", "0"], "--size"),
        (["top", "--interval", "0"], "10ms"),
        (["top", "--interval", "nan"], "--interval"),
        (["top", "--count", "0"], "--count"),
    ],
)
def test_wrong_usage_exits_2_and_names_the_cause(run, broker, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out) == (2, b"")
    assert cause in err


@pytest.mark.parametrize(
    "arguments", [["broker"], ["pub", "t", "x"], ["sub", "t"], ["bench"], ["doctor"]]
)
def test_a_misspelt_config_key_exits_1_with_the_nearest_key(run, broker, make_config, arguments):
    path = make_config(tcp={"num_thread": 2})
    assert run(*arguments, "--config", path) == (
        1,
        b"",
        f"rbmq: {path}: unknown key 'tcp.num_thread'; did you mean 'num_threads'?\n",
    )


@pytest.mark.parametrize(
    "arguments", [["pub", "t", "x"], ["sub", "t"], ["request", "t", "x"], ["log", "list"], ["top"]]
)
def test_no_broker_at_the_address_exits_1_whatever_the_environment_names(run, broker, arguments):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        status, _, err = run(*arguments, "--address", address)
    assert status == 1
    assert address in err


def test_version_is_that_of_the_package(run):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert run("--version") == (0, f"rbmq {project['version']}\n".encode(), "")


def test_an_error_cannot_drive_the_terminal(start, tmp_path):
    _, _, err = start("broker", "--config", tmp_path / "\x1b[2J.toml").finish()
    assert r"\x1b[2J.toml" in err


@pytest.mark.parametrize("word", ["\x9b2J\u202e", "x" * 60_000], ids=["unruly", "long"])
@pytest.mark.parametrize(
    "arguments",
    [
        "{}",
        "pub t x --{}",
        "pub t x {}",
        "pub t x --header {}",
        "pub t x --header k:={}",
        "pub t --file {}",
        "pub t x --config {}",
        "pub t x --address a:{}",
        "pub {}..",
        "sub t --count {}",
        "sub t --on-slow {}",
        "sub t --log l --start {}",
        "sub t --where ={}",
        "log delete {}",
        "queue list {}",
        "queue dead l {}",
        "log create l t --max-age {}",
        "broker --data-dir /dev/null/{}",
    ],
)
def test_an_error_shortens_and_escapes_the_users_words(run, broker, arguments, word):
    status, _, err = run(*arguments.format(word).split(" "))
    assert status in (1, 2)
    assert 0 < len(err) < 2000
    assert all(line.isprintable() for line in err.split("\n"))


def test_starting_the_command_loads_no_heavy_module():
    program = "import sys, rbmq.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "typer" in loaded
    assert not {"rich", "pyarrow", "numpy", "rbmq._bench", "prometheus_client"} & set(loaded)
