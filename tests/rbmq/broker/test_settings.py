"""The [broker] table, which `rbmq` adds to a config."""

import copy
import pickle
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

import rocketbufs as rb
from rbmq import Config, ConfigError
from rbmq._wire.log_settings import LogSettings
from rbmq.broker._settings import TenantSettings, UserSettings
from tests.support.children import say

ROOT = Path(__file__).parents[3]
TUNED = """\
[broker.users.etl]
token_file = "/etc/etl.token"
publish = ["flights.>"]
subscribe = "gates.*"
admin = true
tenant = "acme"
certificate = "etl.example"
groups = "pool"
zero_copy = true

[broker.tenants.acme]
publish_rate = "1MiB/s"
deliver_rate = "2MiB/s"
max_memory = "3MiB"
max_disk = "4MiB"
max_connections = 5

[broker]
listen = "[::1]:0"
anonymous = true
resume_within = 0
max_connections = 7
metrics = "[::1]:7421"
nats = "[::1]:4222"
transports = ["shm", "tcp"]
max_message_size = "1MiB"
max_memory = "1GiB"
max_stall = "1m"
data_dir = "/var/lib/rbmq"
max_staged = "2GiB"
stage_timeout = "2h"

[broker.logs.flights]
topics = ["flights.>", "gates.*"]
max_age = "7d"
max_size = "10GiB"
until_done = true
copies = 2
shards = 4

[broker.logs."orders.v2"]
topics = "orders"
"""


@pytest.fixture
def save(tmp_path):
    def save(text):
        path = tmp_path / "broker.toml"
        path.write_bytes(text.encode())
        return path

    return save


def test_a_file_sets_every_key(save):
    assert msgspec.to_builtins(Config.load(save(TUNED)).broker) == {
        "listen": "[::1]:0",
        "anonymous": True,
        "resume_within": 0,
        "max_connections": 7,
        "metrics": "[::1]:7421",
        "nats": "[::1]:4222",
        "users": (
            (
                "etl",
                {
                    "token_file": "/etc/etl.token",
                    "publish": ("flights.>",),
                    "subscribe": ("gates.*",),
                    "admin": True,
                    "tenant": "acme",
                    "certificate": "etl.example",
                    "groups": ("pool",),
                    "zero_copy": True,
                },
            ),
        ),
        "tenants": (
            (
                "acme",
                {
                    "publish_rate": 1 << 20,
                    "deliver_rate": 2 << 20,
                    "max_memory": 3 << 20,
                    "max_disk": 4 << 20,
                    "max_connections": 5,
                },
            ),
        ),
        "max_memory": 1 << 30,
        "transports": ("shm", "tcp"),
        "max_message_size": 1 << 20,
        "max_stall": 60,
        "data_dir": "/var/lib/rbmq",
        "max_staged": 2 << 30,
        "stage_timeout": 7200,
        "logs": (
            (
                "flights",
                {
                    "topics": ("flights.>", "gates.*"),
                    "max_age": 604_800,
                    "max_size": 10 << 30,
                    "until_done": True,
                    "copies": 2,
                    "shards": 4,
                },
            ),
            (
                "orders.v2",
                {
                    "topics": ("orders",),
                    "max_age": None,
                    "max_size": None,
                    "until_done": False,
                    "copies": None,
                    "shards": 1,
                },
            ),
        ),
    }


def test_keywords_and_a_file_give_the_same_config(save):
    assert Config(**tomllib.loads(TUNED)) == Config.load(save(TUNED)) != Config()


def test_the_sample_file_for_rdma_holds_the_defaults_but_for_where_to_listen():
    config = Config.load(ROOT / "configs/rdma.toml")
    assert config == Config(transport="rdma", broker={"listen": config.broker.listen})


def test_the_manual_describes_every_key():
    manual = (ROOT / "docs/configuration.md").read_text()
    for key in Config().broker.__struct_fields__:
        table = {"logs": LogSettings, "users": UserSettings, "tenants": TenantSettings}.get(key)
        for row in [f"{key}.NAME.{each}" for each in table.__struct_fields__] if table else [key]:
            assert f"| `broker.{row}` |" in manual


def test_a_config_with_the_table_is_frozen_hashable_and_picklable(save):
    config = Config.load(save(TUNED))
    assert {config, pickle.loads(pickle.dumps(config)), copy.deepcopy(config)} == {config}
    with pytest.raises(AttributeError):
        config.broker.max_connections = 3


def test_crlf_case_and_spaces_change_nothing(save):
    typed = TUNED.replace('"tcp"', '" TCP "').replace("7d", "7 D").replace("10GiB", " 10 gib")
    assert Config.load(save(typed.replace("\n", "\r\n"))) == Config.load(save(TUNED))


@pytest.mark.parametrize(
    "typed",
    [
        '[broker.logs.a]\ntopics = ["a.>"]\nmax_age = "1m"',
        "[ broker . logs . 'a' ]  # kept\n\ttopics = [\n  'a.>',\n  'a.>',\n]\nmax_age=60",
        '[broker]\nlogs.a = {topics = "a.>", max_age = "60 s"}',
    ],
)
def test_a_log_reads_the_same_however_its_table_is_typed(save, typed):
    assert Config.load(save(typed)).broker.logs == (("a", LogSettings(("a.>",), 60.0)),)


@pytest.mark.parametrize(
    ("written", "folder"),
    [("data", "data"), ("./my data/", "my data"), ("a/../données", "données"), ("~/d", "home/d")],
)
def test_the_data_directory_is_relative_to_the_file(save, tmp_path, monkeypatch, written, folder):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path.parent)
    path = save(f'broker.data_dir = "{written}"').relative_to(tmp_path.parent)
    assert Config.load(path).broker.data_dir == str(tmp_path / folder)


def test_a_data_directory_in_keywords_is_relative_to_the_working_directory(save, monkeypatch):
    Config.load(save(TUNED))
    monkeypatch.chdir(ROOT)
    assert Config(broker={"data_dir": Path("data")}).broker.data_dir == str(ROOT / "data")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('broker.transports = "shm"', "broker.transports: expected a list"),
        ("broker.transports = []", "broker.transports: expected a list"),
        ('broker.transports = ["tcp", "rmda"]', "'rmda' is not a choice; did you mean 'rdma'?"),
        ("broker.max_message_size = 0", "broker.max_message_size: must be from 1B to 1GiB"),
        ("broker.max_stall = 0", "broker.max_stall: must be from 10ms to 365d"),
        ("broker.resume_within = -1", "broker.resume_within: must be from 0 to 365d"),
        ('broker.anonymous = "yes"', "broker.anonymous: expected true or false"),
        ('max_stall = "1m"', "'max_stall' belongs under [broker]"),
        ('data_dir = "data"', "'data_dir' belongs under [broker]"),
        ('broker.datadir = "data"', "did you mean 'data_dir'?"),
        ('broker.data_dir = " "', "broker.data_dir: expected a path"),
        ("broker.data_dir = true", "broker.data_dir: expected a path"),
        ('[broker.logs.a]\ndata_dir = "data"', "'data_dir' belongs under [broker]"),
        ("[logs.a]", "'logs' belongs under [broker]"),
        ("[broker.log.a]", "did you mean 'logs'?"),
        ('[broker.logs]\ntopics = ["a"]', "as in [broker.logs.NAME]"),
        ('[[broker.logs]]\nname = "a"', "as in [broker.logs.NAME]"),
        ('broker.logs.a = ["a.>"]', "broker.logs.a: expected a table of topics"),
        ('broker.logs.a.topic = "a"', "'broker.logs.a.topic'; did you mean 'topics'?"),
        ("broker.logs.a.topics = [1]", "broker.logs.a.topics: expected a list of patterns"),
        ('broker.max_age = "7d"', "'max_age' belongs under [broker.logs.NAME]"),
        ('broker.logs.a.max_age = "1w"', "broker.logs.a.max_age: unknown unit 'w'"),
        ("broker.logs.a.max_size = 0", "broker.logs.a.max_size: must be from 4KiB"),
        ("broker.max_staged = 0", "broker.max_staged: must be from 4KiB"),
        ("broker.stage_timeout = 0", "broker.stage_timeout: must be from 10ms"),
        ("broker.listen = 7420", "broker.listen: expected an address"),
        ('broker.listen = "localhost:99999"', "broker.listen: bad address"),
    ],
)
def test_a_mistake_reads_the_same_in_a_file_and_in_keywords(save, text, complaint):
    path = save(text)
    with pytest.raises(ConfigError) as from_keywords:
        Config(**tomllib.loads(text))
    with pytest.raises(ConfigError) as from_file:
        Config.load(path)
    assert complaint in str(from_keywords.value)
    assert str(from_file.value) == f"{path}: {from_keywords.value}"


def test_replace_changes_the_keys_that_it_names_and_no_others():
    first = Config(transport="shm", broker={"max_stall": "1m", "logs": {"old": {"topics": "a"}}})
    logs = {"new": {"topics": "b"}}
    changed = first.replace(broker={"logs": logs})
    assert changed == Config(transport="shm", broker={"max_stall": "1m", "logs": logs})
    assert first.replace() == first != changed
    assert first.replace(buffer_size="1MiB").broker == first.broker


def use_rocketbufs_alone(listen, use, path):
    with rb.Listener(listen) as listener, rb.Connection(listener.address) as connection:
        rb.ROut(connection).close()
    config = rb.Config(tcp={"num_threads": 2}).replace(buffer_size="1MiB")
    say(pickle.loads(pickle.dumps(config)) == config and "rbmq" not in sys.modules)
    uses = {
        "load": lambda: rb.Config.load(path).broker.max_connections,
        "read": lambda: config.broker.max_connections,
        "error": lambda: rb.NoResponders is sys.modules["rbmq"].NoResponders,
    }
    try:
        say(uses[use]())
    except rb.ConfigError as error:
        say(str(error).removeprefix(f"{path}: "))
    say("rbmq" in sys.modules)


@pytest.mark.tcp_only
@pytest.mark.parametrize(
    ("use", "text", "expected"),
    [
        ("load", "[broker]\nmax_connections = 7", 7),
        ("read", "", 50_000),
        ("error", "", True),
        ("load", "[brokr]", "unknown key 'brokr'; did you mean 'broker'?"),
        ("load", 'data_dir = "d"', "unknown key 'data_dir'; 'data_dir' belongs under [broker]"),
    ],
    ids=["the table", "the attribute", "an error", "a misspelt table", "a misplaced key"],
)
def test_rocketbufs_imports_rbmq_only_when_asked_for_something_of_it(
    spawn, listen, save, use, text, expected
):
    child = spawn(use_rocketbufs_alone, listen, use, str(save(text)))
    assert [child.hear() for _ in range(3)] == [True, expected, True]
    child.ends_cleanly()
