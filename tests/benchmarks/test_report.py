import pytest

from benchmarks import suites
from benchmarks.plots import draw
from benchmarks.report import comparison, report
from benchmarks.results import NO_RESULTS, Results
from benchmarks.roster import NAMES, role_of, systems_named
from benchmarks.targets import operation_rows, target_rows
from rbmq._bench.cells import PERCENTILES
from rbmq._bench.runs import Run

pytestmark = pytest.mark.slow

FIGURES = [
    "messages_per_second",
    "megabytes_per_second",
    "deliveries_per_second",
    "broker_cpu_seconds_per_million",
    "subscriber_cpu_seconds_per_million",
    *(f"round_trip_p{percent:g}_us" for percent in PERCENTILES),
]


def made_up(suite, samples):
    """Results in which each of a system's figures has the same samples in every cell."""
    systems = [system for name in NAMES for system in systems_named(name, [])]
    systems = [system for system in systems if system.name in samples]
    plan = suites.plan_of(suite, systems, False, None)
    runs = [
        Run(system.name, cell.name, dict.fromkeys(FIGURES, value))
        for cell, system, _ in plan
        for value in samples[system.name]
    ]
    roles = {system.name: role_of(system) for system in systems}
    return Results("a machine", {}, roles, 3, {cell.name: 1 for cell, _, _ in plan}, runs)


def rows_of(samples):
    return target_rows(made_up("targets", samples), made_up("load", samples), NO_RESULTS)


def test_a_target_sets_medians_against_the_best_peer_whichever_way_is_better():
    samples = {"rbmq tcp": [1, 20, 900], "redis": [2, 2, 50], "nats": [4, 4, 1], "relay": [40]}
    rows = [" | ".join(row) for row in rows_of(samples)]
    assert {
        "32 B | TCP | ≥ 9 times the peer | 5.00 | no",
        "1 KiB | TCP | ≥ 4 times the peer | 5.00 | yes",
        "512 KiB | TCP | ≥ 0.85 times the relay | 0.500 | no",
        "Round trip, p50 | TCP | ≤ 0.45 times the peer | 10.0 | no",
        "1 KiB | Shared memory | ≥ 8 times the peer on one machine |  | not measured",
        "Flow control, 32 B | TCP | costs < 3% |  | not measured",
    } <= set(rows)


def test_a_peer_that_stays_on_one_machine_is_set_against_shared_memory_alone():
    samples = {"rbmq tcp": [20], "rbmq shm": [60], "zeromq": [10], "iceoryx2": [40]}
    assert {
        "512 KiB | TCP | ≥ 1.5 times the peer | 2.00 | yes",
        "32 KiB | Shared memory | ≥ 2 times the peer on one machine | 1.50 | no",
        "Round trip, p50 | Shared memory | ≤ 2.5 times the peer on one machine | 6.00 | no",
        "Round trip at 50,000/s, p99 | TCP | ≤ 0.7 times ZeroMQ | 2.00 | no",
    } <= {" | ".join(row) for row in rows_of(samples)}
    row = comparison(made_up("targets", samples)).splitlines()[2]
    assert [each.strip() for each in row.split("|")[-3:-1]] == ["2.00", "1.50"]


def test_tls_is_set_against_the_best_peer_that_encrypts():
    results = made_up(
        "operation", {"rbmq tcp": [25], "zenoh": [10], "redis": [5], "iceoryx2": [99]}
    )
    assert {
        "1 KiB with TLS | TCP | ≥ 3 times the peer, encrypted | 2.50 | no",
        "32 KiB with TLS | TCP | ≥ 2 times the peer, encrypted | 2.50 | yes",
    } <= {" | ".join(row) for row in operation_rows(results)}


def test_the_suites_have_their_plots_and_the_thesis_its_ratios(tmp_path):
    samples = {"rbmq tcp": [30], "rbmq shm": [60], "redis": [10]}
    found = {name: made_up(name, samples) for name in ("targets", "sizes", "load", "growth")}
    for name, results in found.items():
        draw(name, results, tmp_path)
    plots = {"headline", "messages", "bytes", "cpu", "round-trip", "growth"}
    assert {path.stem for path in tmp_path.glob("*.png")} == plots
    row = next(line for line in report(found).splitlines() if "Broker CPU to Redis's" in line)
    assert [each.strip() for each in row.split("|")[2:6]] == ["1.14", "0.17", "3.00", "6.00"]
