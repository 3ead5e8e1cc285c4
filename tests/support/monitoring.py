"""Clients of a broker's metrics port."""

import contextlib
import http.client
import socket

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


def scrape(address):
    status, text = get(address, "/metrics")
    assert status == 200, text
    return series_of(text)
