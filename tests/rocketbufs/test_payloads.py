"""Which objects are data."""

import pytest

from tests.support.links import BID, take
from tests.support.pointers import DATA, POINTERS

pytestmark = pytest.mark.tcp_only


def test_addresses_are_not_written_to_a_buffer(link):
    for data in POINTERS.values():
        with pytest.raises(TypeError, match="addresses"):
            link.out.write(BID, data)
    segment = link.out.get_output_segment(BID, 16)
    for data in POINTERS.values():
        with pytest.raises(TypeError, match="addresses"):
            segment[:] = data


def test_buffers_that_only_look_like_pointers_are_written(link):
    for data in DATA.values():
        link.out.write(BID, data)
        assert take(link.rin) == (BID, bytes(16))
