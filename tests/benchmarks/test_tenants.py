import pytest

from benchmarks.cells import neighbours
from rbmq._bench.processes import forking_workers

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("neighbour", neighbours.NEIGHBOURS)
def test_a_tenant_makes_its_round_trips_beside_each_neighbour(neighbour):
    with forking_workers():
        median, p99, rate = neighbours.measure(neighbour, 1.0, yields=False)
    assert 0 < median <= p99
    assert (rate is not None) == (neighbour == "floods")
