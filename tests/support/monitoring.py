"""Clients of a broker's metrics port."""

import contextlib
import http.client
import socket
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import WAIT

AWKWARD_NAMES = [
    'say "hi" \\',
    "two\nlines",
    r"two\nlines",
    "\x1b[2J",
    "[/bold] :smile:",
    "\r\t\x00\x9b\u202e",
    "日本語",
    "語" * 255,
]


def dial(address):
    return socket.create_connection(address.rsplit(":", 1), WAIT)


def get(address, path):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=WAIT)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def series_of(text):
    """For each metric, its figures by their labels' values, in the order of the labels' names."""
    metrics = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            series = metrics.setdefault(sample.name, {})
            labels = tuple(value for _, value in sorted(sample.labels.items()))
            assert labels not in series, f"{sample} comes twice"
            series[labels] = sample.value
    return metrics


def promtool(*arguments, text):
    done = subprocess.run(
        ["promtool", "check", *arguments], input=text, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def scrape(address):
    status, text = get(address, "/metrics")
    assert status == 200, text
    return series_of(text)


def ailing_cluster():
    """What `stats()["cluster"]` would be with a shard in each state, and with awkward names."""
    a, b, dead = "aaaaaaa1", "aaaaaaa2", "c\x1b[2J[b]"
    brokers = [(a, "a:1", True), (b, "b:1", True), (dead, "c\n:1", False)]
    shards = [
        ("odd\x1b", 0, 1, a, [a], [a]),
        ("t", 0, 1, a, [a, b], [a, b]),
        ("t", 1, 1, a, [a, b, dead], [a, b, dead]),
        ("t", 2, 1, a, [a, b, dead], [a, dead]),
        ("t", 3, 1, dead, [dead, b], [dead, b]),
    ]
    of_a_shard = ("log", "shard", "epoch", "leader", "copies", "in_sync")
    return {
        "brokers": [dict(zip(("id", "address", "alive"), each, strict=True)) for each in brokers],
        "shards": [dict(zip(of_a_shard, each, strict=True)) for each in shards],
        "id": a,
        "etcd_reachable": False,
        "bytes_fed": 700,
        "messages_crossed": 9,
    }
