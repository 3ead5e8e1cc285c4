"""Which objects are data."""

import numpy as np
import pytest

import rbmq
from tests.support.brokers import receive_until
from tests.support.pointers import DATA, POINTERS
from tests.support.waiting import WAIT, background

pytestmark = pytest.mark.tcp_only


def calls(pub):
    return [
        lambda data: pub.publish("t", data),
        lambda data: pub.publish("t", data, {"n": 1}),
        lambda data: pub.publish_many("t", [data]),
        lambda data: pub.publish_batch([("t", data)]),
        lambda data: pub.request("t", data),
    ]


@pytest.mark.parametrize("kind", POINTERS)
def test_no_call_sends_addresses(pub, sub, kind):
    asking = background(pub.request, "t", b"?", timeout=WAIT)
    request = sub.receive(timeout=WAIT)
    for call in [*calls(pub), request.reply, lambda data: rbmq.Message("t", data)]:
        with pytest.raises(TypeError, match="addresses"):
            call(POINTERS[kind])
    with pytest.raises(TypeError, match="culprit"):
        pub.publish("t", b"", {"culprit": POINTERS[kind]})
    request.reply(b"!")
    assert asking.result(WAIT).data == b"!"
    pub.publish("end", b"")
    assert receive_until(sub, "end") == []


@pytest.mark.asyncio
async def test_no_asyncio_call_sends_addresses(aio):
    for call in calls(await aio.publisher()):
        with pytest.raises(TypeError, match="addresses"):
            await call(POINTERS["objects"])


def test_buffers_that_only_look_like_pointers_are_sent(pub, sub):
    pub.publish_many("t", DATA.values())
    assert [sub.receive(timeout=WAIT).data for _ in DATA] == [bytes(16)] * len(DATA)


def test_numpy_scalars_are_headers_of_the_python_types(pub, sub):
    expected = {"yes": True, "no": False, "int": 7, "float": 1.5, "str": "é", "bytes": b"x"}
    scalars = [np.True_, np.False_, np.uint8(7), np.float16(1.5), np.str_("é"), np.bytes_(b"x")]
    pub.publish("t", b"", dict(zip(expected, scalars, strict=True)))
    assert repr(sub.receive(timeout=WAIT).headers) == repr(expected)


@pytest.mark.parametrize(
    "value", [np.timedelta64(1, "ns"), np.datetime64(1, "ns"), np.complex64(1)], ids=repr
)
def test_a_numpy_scalar_that_no_header_can_hold_is_refused_by_its_full_name(pub, value):
    with pytest.raises(TypeError, match=f"'culprit' is a numpy.{type(value).__name__};"):
        pub.publish("t", b"", {"culprit": value})
