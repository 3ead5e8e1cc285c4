import copy
import pickle
import tomllib
from pathlib import Path

import msgspec
import pytest

from rocketnet import Config, ConfigError
from rocketnet._config import resolve_config

ROOT = Path(__file__).parents[2]
TUNED = """\
transport = "tcp"
buffer_size = "16MiB"
flow_control = false
peer_timeout = "500ms"

[tcp]
num_threads = 2
thread_pinning = true

[rdma]
num_threads = 3
busy_poll = true

[shm]
allow_other_users = true

[tls]
ca = "/etc/ca.pem"
cert = "/etc/broker.pem"
key = "/etc/broker.key"
client_ca = "/etc/clients.pem"
"""


def as_dict(config):
    keys = [key for key in config.__struct_fields__ if not key.startswith("_")]
    return {key: msgspec.to_builtins(getattr(config, key)) for key in keys}


@pytest.fixture
def save(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "broker.toml"
        path.write_bytes(text.encode(encoding))
        return path

    return save


def test_a_file_sets_every_key(save):
    assert as_dict(Config.load(save(TUNED))) == {
        "transport": "tcp",
        "buffer_size": 16 << 20,
        "flow_control": False,
        "peer_timeout": 0.5,
        "tcp": {"num_threads": 2, "thread_pinning": True},
        "rdma": {"num_threads": 3, "busy_poll": True},
        "shm": {"allow_other_users": True},
        "tls": {
            "ca": "/etc/ca.pem",
            "cert": "/etc/broker.pem",
            "key": "/etc/broker.key",
            "client_ca": "/etc/clients.pem",
        },
    }


def test_keywords_and_a_file_give_the_same_config(save):
    assert Config(**tomllib.loads(TUNED)) == Config.load(save(TUNED))


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_the_sample_file_holds_the_defaults(transport):
    assert Config.load(ROOT / f"configs/{transport}.toml") == Config(transport=transport)


def test_the_manual_describes_every_key():
    manual = (ROOT / "docs/configuration.md").read_text()
    for name, value in as_dict(Config(tls={})).items():
        for key in [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]:
            assert f"| `{key}` |" in manual


def test_a_config_is_frozen_hashable_and_picklable(save):
    config = Config.load(save(TUNED))
    assert {config, pickle.loads(pickle.dumps(config)), copy.deepcopy(config)} == {config}
    with pytest.raises(AttributeError):
        config.buffer_size = 4096
    with pytest.raises(AttributeError):
        config.tcp.num_threads = 3


def test_a_byte_order_mark_crlf_case_and_spaces_change_nothing(save):
    typed = TUNED.replace('"tcp"', '" TCP "').replace("16MiB", "16 mib").replace("ms", " MS ")
    config = Config.load(save(typed.replace("\n", "\r\n"), "utf-8-sig"))
    assert config == Config.load(save(TUNED))


@pytest.mark.parametrize(
    ("written", "size"),
    [
        (4096, 4096),
        (4e6, 4_000_000),
        ("65_536", 65536),
        ("5000 B", 5000),
        ("1.5MiB", 3 << 19),
        ("4MB", 4_000_000),
        ("1GiB", 1 << 30),
    ],
)
def test_sizes_become_whole_bytes(written, size):
    read = Config(buffer_size=written).buffer_size
    assert (read, type(read)) == (size, int)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(3, 3), (0.25, 0.25), ("250ms", 0.25), (".5s", 0.5), ("2m", 120), ("1h", 3600), ("1d", 86400)],
)
def test_durations_become_seconds(written, seconds):
    read = Config(peer_timeout=written).peer_timeout
    assert (read, type(read)) == (seconds, float)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[tcp]\nnum_thread = 2", "unknown key 'tcp.num_thread'; did you mean 'num_threads'?"),
        ("bufferSize = 4096", "unknown key 'bufferSize'; did you mean 'buffer_size'?"),
        ("[TCP]", "unknown key 'TCP'; did you mean 'tcp'?"),
        ("cls = 1", "unknown key 'cls'; did you mean 'tls'?"),
        ("zzz = 1", "unknown key 'zzz'; choose from transport, buffer_size"),
        ("num_threads = 2", "'num_threads' belongs under [tcp]"),
        ("[tcp]\nbuffer_size = 4096", "'buffer_size' belongs at the top"),
        ("tcp = true", "tcp: expected a table of num_threads"),
        ('transport = "tpc"', "transport: 'tpc' is not a choice; did you mean 'tcp'?"),
        ('buffer_size = "4Mi"', "buffer_size: unknown unit 'Mi' in '4Mi'; did you mean 'MiB'?"),
        ('buffer_size = "1,5MiB"', "buffer_size: expected bytes or a size"),
        ("buffer_size = true", "buffer_size: expected bytes or a size"),
        ("buffer_size = inf", "buffer_size: expected bytes or a size"),
        ("buffer_size = 4095", "buffer_size: must be from 4KiB to 1GiB, not 4095"),
        ("buffer_size = 1073741825", "buffer_size: must be from 4KiB to 1GiB"),
        ('peer_timeout = "4MiB"', "peer_timeout: unknown unit 'MiB'"),
        ("peer_timeout = 0", "peer_timeout: must be from 10ms to 7d"),
        ("peer_timeout = nan", "peer_timeout: expected seconds"),
        ('flow_control = "false"', "flow_control: expected true or false, without quotes"),
        ("tcp.num_threads = 0", "tcp.num_threads: must be from 1 to 64"),
        ("tcp.num_threads = true", "tcp.num_threads: expected a whole number"),
        ("rdma.num_threads = 65", "rdma.num_threads: must be from 1 to 64"),
        ("busy_poll = true", "'busy_poll' belongs under [rdma]"),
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


def test_a_file_that_is_not_toml_is_named_with_the_line(save):
    with pytest.raises(ConfigError, match=r"broker\.toml: not valid TOML.*line 2"):
        Config.load(save("\nbuffer_size = 4MiB"))


def test_a_file_in_another_encoding_is_refused(save):
    with pytest.raises(ConfigError, match=r"broker\.toml: .*save the file as UTF-8"):
        Config.load(save(TUNED, "utf-16"))


def test_a_path_given_to_the_constructor_points_to_load():
    with pytest.raises(TypeError, match=r"Config\.load"):
        Config("broker.toml")


def test_the_environment_names_the_file_only_when_no_config_is_given(save, monkeypatch):
    monkeypatch.setenv("ROCKETBUFS_CONFIG", str(save(TUNED)))
    assert resolve_config(None).tcp.num_threads == 2
    assert resolve_config(Config()) == Config()
    assert resolve_config(ROOT / "configs/tcp.toml") == Config()
    monkeypatch.setenv("ROCKETBUFS_CONFIG", "")
    assert resolve_config(None) == Config()


def test_a_missing_file_says_where_its_name_came_from(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKETBUFS_CONFIG", str(tmp_path / "gone.toml"))
    with pytest.raises(ConfigError, match=r"gone\.toml: .*No such file.*ROCKETBUFS_CONFIG"):
        resolve_config(None)


def test_a_number_is_not_taken_for_a_file_descriptor():
    with pytest.raises(TypeError, match="a Config, a path or None"):
        resolve_config(0)


def test_replace_changes_the_keys_that_it_names_and_no_others():
    first = Config(transport="shm", tls={"ca": "/ca.pem"})
    changed = first.replace(buffer_size="1MiB", tls={"key": "/key"})
    assert changed == Config(
        transport="shm", buffer_size="1MiB", tls={"ca": "/ca.pem", "key": "/key"}
    )
    assert first.replace() == first != changed
    assert first.replace(tls=None).tls is None
    assert Config().replace(tls={}).tls is not None


def test_replace_checks_its_keys_as_the_constructor_does():
    with pytest.raises(ConfigError, match=r"'tcp\.num_thread'; did you mean 'num_threads'"):
        Config().replace(tcp={"num_thread": 2})
    with pytest.raises(ConfigError, match=r"^buffer_size: "):
        Config().replace(buffer_size=1)


ABSURD = {
    "nested lists": "buffer_size = " + "[" * 5000 + "]" * 5000,
    "nested tables": "tcp = " + "{a = " * 5000 + "1" + "}" * 5000,
    "a dotted key": "transport" + ".a" * 50_000 + " = 1",
    "a dotted heading": "[transport" + " . 'a'" * 50_000 + "]",
    "a dotted key in a table": "tcp = {num_threads" + '."a"' * 50_000 + " = 1}",
    "a decimal number": "buffer_size = " + "9" * 6000,
    "a hexadecimal number": "tcp.num_threads = 0x" + "f" * 6000,
    "a number for a table": "tcp = 0x" + "f" * 6000,
    "a number in a list": "transport = [0x" + "f" * 6000 + "]",
    "a fraction": "peer_timeout = " + "9" * 6000 + ".5",
    "a size": f'buffer_size = "{"9" * 200_000}!"',
    "spaces in a duration": f'peer_timeout = "1{" " * 200_000}!"',
    "a unit": f'buffer_size = "1{"x" * 60_000}"',
    "a key": "x" * 60_000 + " = 1",
    "a heading twice": f"[{'x' * 60_000}]\n" * 2,
    "a path": f'tls.ca = "{"x" * 60_000}"',
    "a host": f'broker.listen = "{"x." * 30_000}"',
    "a port": f'broker.listen = "x:{"9" * 6000}"',
    "a zone": f'broker.listen = "[::1%{"x" * 6000}]"',
    "a name": f'broker.logs."\\u009b\\u202e{"x" * 60_000}".max_age = true',
}


@pytest.mark.parametrize("text", ABSURD.values(), ids=ABSURD)
def test_an_absurd_file_gets_a_short_and_printable_error(save, text):
    with pytest.raises(ConfigError, match=r"broker\.toml: ") as raised:
        Config.load(save(text))
    assert len(str(raised.value)) < 1600
    assert str(raised.value).isprintable()
    assert "set_int_max_str_digits" not in str(raised.value)


@pytest.mark.parametrize("key", ["transport", "buffer_size", "flow_control", "tcp"])
def test_an_absurd_keyword_gets_a_short_error(key):
    nested = []
    for _ in range(5000):
        nested = [nested]
    for value in (nested, 10**6000):
        with pytest.raises(ConfigError, match=rf"^{key}: .{{,200}}$"):
            Config(**{key: value})


@pytest.mark.parametrize(("path", "cause"), [("/dev/zero", "larger than"), ("a\0b", "null byte")])
def test_a_path_that_is_no_config_file_is_refused(path, cause):
    with pytest.raises(ConfigError, match=cause):
        Config.load(path)
