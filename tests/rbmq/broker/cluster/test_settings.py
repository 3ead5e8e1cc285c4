"""The [cluster] table."""

from pathlib import Path

import pytest

from rbmq.broker._cluster.settings import ClusterSettings
from rocketbufs import Config, ConfigError

ROOT = Path(__file__).parents[4]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["a:1", "b"], ("a:1", "b:2379")),
        ("a:1, b:2,a:1", ("a:1", "b:2")),
        ("http://[::1]/", ("[::1]:2379",)),
        ("https://a:1,HTTPS://b", ("https://a:1", "https://b:2379")),
    ],
)
def test_the_addresses_of_etcd_may_be_written_as_its_own_tools_take_them(written, meant):
    config = Config(cluster={"etcd": written})
    assert config.cluster.etcd == meant
    assert config.replace(cluster={"etcd": meant}) == config


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("etcd", 2379, "expected a list"),
        ("etcd", [2379], "expected an address"),
        ("etcd", "", "expected an address"),
        ("etcd", "shm://a", "unknown scheme"),
        ("etcd", "https://a,b", "on all or none"),
        ("name", "a/b", "letters, digits"),
        ("lease", "1s", "must be from 2s"),
        ("advertise", "7420", "host is missing"),
        ("etcd_user", "", "name of a user"),
    ],
)
def test_a_mistake_is_named(key, value, words):
    with pytest.raises(ConfigError, match=f"cluster.{key}: .*{words}"):
        Config(cluster={key: value})


def test_the_sample_file_is_valid_and_its_paths_are_relative_to_it():
    config = Config.load(ROOT / "configs/cluster.toml")
    assert config.cluster.token_file == str(ROOT / "configs/cluster.token")


def test_the_manual_describes_every_key():
    manual = (ROOT / "docs/configuration.md").read_text()
    for key in ClusterSettings.__struct_fields__:
        assert f"| `cluster.{key}` |" in manual
