"""From the times of floods to unit costs, and that the floods are what they are said to be."""

import msgspec
import pytest

import rbmq
from rbmq._bench.cells import Throughput
from rbmq._bench.loaded import LoadedRbmq
from rbmq._bench.processes import forking_workers
from rbmq._bench.samples import sample_events, sample_filters
from rbmq._filter import compile_filter
from rbmq._filter.matcher import Matcher
from rbmq._plan.calibration import Flood, Times, filter_costs, live_costs, log_costs
from rbmq._plan.costs import HEADER_BYTES, IndexCosts, LiveCosts, at
from tests.support.log_files import BATCH_END, BATCH_HEADER, parse

MATCHER = IndexCosts(event=1, match=2, subscription=3, unindexed=4)


class Machine(dict):
    """The timings of a machine whose costs are known, and which keeps 80% of its 2 cores busy."""

    def __missing__(self, flood):
        size = flood.size + HEADER_BYTES * bool(flood.matches)
        publisher, subscriber = 50 + size, 60 + size
        broker = 10 + size / 4 + flood.subscribers * (5 + size / 8)
        if flood.is_stored:
            return Times(900 + 7 * size, publisher, broker + 30 + size, 0)
        if flood.matches:
            publisher, subscriber = publisher + 100, subscriber + 20
            broker += 200 + 40 * flood.matches
        clock = (publisher + broker + subscriber * flood.subscribers) / 1.6
        return Times(clock, publisher, broker, subscriber)


@pytest.mark.parametrize("size", [16, 1000, 60_000])
def test_the_costs_of_a_known_machine_are_found_again(size):
    live = live_costs(Machine(), cores=2)
    log = log_costs(Machine(), live, 10**9)
    found = [at(curve, size) for curve in (*msgspec.structs.astuple(live), log.cpu, log.disk)]
    known = [50 + size, 60 + size, 10 + size / 4, 5 + size / 8, 0.8, 30 + size, 900 + 7 * size]
    assert found == pytest.approx(known)


def test_so_are_those_of_its_filters():
    filters = filter_costs(Machine(), live_costs(Machine(), cores=2), MATCHER)
    assert (filters.publisher, filters.subscriber) == pytest.approx((100, 20))
    assert msgspec.structs.astuple(filters.broker) == pytest.approx((200, 40, 3, 4))


def test_cores_that_a_flood_could_not_use_do_not_count_as_lost():
    timings = Machine({Flood(16, count): Times(100, 100, 30, 50) for count in (1, 4)})
    assert live_costs(timings, cores=64).efficiency[16] == 1


@pytest.mark.parametrize("with_four", [1e-7, 9e-6])
def test_noise_gives_no_cost_that_could_not_be_read_back(with_four):
    sizes = live_costs(Machine(), cores=2).intake
    timings = {Flood(size, 1): Times(1e-6, 1e-6, 1e-6, 1e-6) for size in sizes}
    timings |= {Flood(size, 4): Times(1e-6, 1e-6, with_four, 1e-6) for size in sizes}
    live = live_costs(timings, cores=2)
    assert msgspec.json.decode(msgspec.json.encode(live), type=LiveCosts) == live


def test_each_sample_event_passes_as_many_filters_as_were_asked_for():
    filters, matcher = sample_filters(accounts=7, matches=3), Matcher()
    for where in filters:
        matcher.add(compile_filter(where))
    assert len(set(filters)) == 21
    assert [len(matcher.match(event)) for event in sample_events(7)] == [3] * 7


@pytest.mark.tcp_only
def test_a_stored_flood_is_in_its_log_with_its_headers_and_leaves_no_file(config, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    stored = []
    with forking_workers():
        for accounts in (0, 3):
            system = LoadedRbmq("stored", rbmq.Config.load(config), disk=disk, accounts=accounts)
            with system.serve(16) as server, rbmq.Admin(server.address, config=config) as admin:
                system.publish(server.address, bytes(16), [9999])
                (log,) = admin.logs()
                (file,) = disk.rglob("*.log")
                batches = parse(file).batches
            assert log["next_offset"] == 10_000
            framing = BATCH_HEADER.size + len(BATCH_END)
            stored.append(sum(each.end - each.start - framing for each in batches))
    # The last message ends the flood, and has no payload.
    assert stored == [10_000 * size - 16 for size in (32, 32 + HEADER_BYTES)]
    assert not list(disk.iterdir())


@pytest.mark.tcp_only
def test_every_subscriber_gets_the_messages_of_every_publisher_through_its_filters(config):
    """The cell fails unless the counts agree."""
    system = LoadedRbmq("filtered", rbmq.Config.load(config), publishers=3, accounts=5, matches=2)
    with forking_workers():
        figures = Throughput(16, subscribers=2).run(system, 0)
    assert figures["publisher_cpu_seconds_per_million"] > 0
