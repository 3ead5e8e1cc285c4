"""RBMQ's verdict on a filter, beside the exact check of the same subscription."""

import contextlib
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rbmq
from examples.context_broker.filters import filter_of, headers_of
from examples.context_broker.ngsi import geo
from examples.context_broker.ngsi.entities import read_attributes
from examples.context_broker.ngsi.errors import BadRequest
from examples.context_broker.ngsi.statements import Statement
from examples.context_broker.ngsi.subscriptions import Subscription, Trigger, read_terms
from examples.context_broker.ngsi.updates import creation
from tests.examples.context_broker.support import terms
from tests.support.brokers import receive_until
from tests.support.waiting import WAIT

TEXTS = ["", "x", "1", "2018-12-05", "%", '"', "x\0y", "é\n😀", "\\", ") OR (TRUE", "' OR ''='"]
PLAIN = [{"value": x} for x in (0, 1, -2.5, 1e-7, 1e22, 2**53 + 1, True, False, *TEXTS)]
PLAIN += [{"type": "DateTime", "value": "2018-12-05"}, None]
ODD = [{"value": x} for x in (None, [1, "x"], [], {"k": 1}, 2**70, "x" * 300)]
WORDS = ["0", "1", "-2.5", "1e-7", "1e22", str(2**53), "true", "x", "2018-12-05T00:00Z"]
WORDS += [f"'{text}'" for text in TEXTS if "'" not in text]
ODD_WORDS = ["null", str(2**70), "x" * 300]


@pytest.fixture(scope="module")
def passed():
    """The indices of the changes that the trigger's filter lets through."""
    with (
        rbmq.Broker("127.0.0.1:0") as broker,
        rbmq.Publisher(broker.address) as pub,
        rbmq.Subscriber(broker.address, "end") as sub,
    ):

        def passed(trigger, changes):
            sub.subscribe("c", where=filter_of(trigger))
            pub.publish_batch([("c", str(n), headers_of(x)) for n, x in enumerate(changes)])
            pub.publish("end", b"")
            pub.flush(WAIT)
            sub.unsubscribe("c")
            return {int(message.data) for message in receive_until(sub, "end")}

        yield passed


def trigger_for(paths=("/#",), **options):
    return Trigger(Subscription("s", "", paths, 0, read_terms(terms("", **options))))


def change(attrs, path="/", name="e"):
    attrs = {name: each for name, each in attrs.items() if each}
    return creation("", path, name, "T", read_attributes(attrs, key_values=False))


def fired(trigger, changes):
    return {number for number, each in enumerate(changes) if trigger.fires_on(each)}


def triggers(names, words, count):
    chance = random.Random(1)
    forms = ["{n}", "!{n}", "{n}=={a},{b}", "{n}!={a},{b}", "{n}=={a}..{b}", "{n}!={a}..{b}"]
    forms += [f"{{n}}{sign}{{a}}" for sign in ("==", "!=", "<", "<=", ">", ">=")]
    for _ in range(count):
        a, b = chance.choices(words, k=2)
        q = chance.choice(forms).format(n=chance.choice(names), a=a, b=b)
        with contextlib.suppress(BadRequest):  # Such as a range from a number to a text.
            yield q, trigger_for(condition={"expression": {"q": q}})


def test_on_plain_values_the_filter_alone_is_exact(passed):
    changes = [change({"in": each}) for each in PLAIN]
    verdicts = set()
    for q, trigger in triggers(["in"], WORDS, 200):
        verdicts.add(frozenset(wanted := fired(trigger, changes)))
        assert passed(trigger, changes) == wanted, q
    assert len(verdicts) > 40


def test_on_any_value_the_filter_passes_all_that_fires(passed):
    long = "n" * 256
    changes = [change({name: each}) for each in PLAIN[:4] + ODD for name in ("a", long)]
    changes.append(change({f"a{number or ''}": {"value": "x" * 200} for number in range(400)}))
    for q, trigger in triggers(["a", "a.k", long, "dateCreated"], WORDS[:8] + ODD_WORDS, 150):
        assert passed(trigger, changes) >= fired(trigger, changes), q


@pytest.mark.parametrize("text", TEXTS)
def test_any_text_stays_text(passed, text):
    trigger = trigger_for()
    trigger.selection.statements = [Statement("a", None, (), "in", operands=({"text": text},))]
    assert passed(trigger, [change({"a": {"value": x}}) for x in TEXTS]) == {TEXTS.index(text)}


def test_ids_paths_attributes_and_a_box_are_in_the_filter(passed):
    near = {"georel": "near;maxDistance:5000", "geometry": "point", "coords": "0,180"}
    condition = {"attrs": ["a"], "expression": near}
    trigger = trigger_for(("/a/#", "/b"), entities=[{"id": "e"}], condition=condition)
    good = {"a": {"value": 1}, "at": {"type": "geo:point", "value": "0,-179.99"}}
    changes = [change(good, path) for path in ("/a", "/a/x", "/b", "/", "/a0", "/a_", "/b/x")]
    changes += [change(good, "/a", "f"), change(good | {"a": None}, "/a")]
    changes += [change(good | {"at": {"type": "geo:point", "value": "0,179.9"}}, "/a")]
    assert passed(trigger, changes) == fired(trigger, changes) == {0, 1, 2}


def test_a_subscription_too_long_for_a_filter_still_fires(passed):
    names = [str(number).ljust(256, "x") for number in range(400)]
    trigger = trigger_for(entities=[{"id": name} for name in names])
    assert passed(trigger, [change({}, name=names[-1])]) == {0}


POINTS = st.builds(geo.Point, st.floats(-90, 90), st.floats(-180, 180))


@given(POINTS, POINTS, st.sampled_from([1, 1e-2, 1e-5]))
def test_the_box_holds_the_whole_circle(centre, towards, share):
    point = geo.Point(*(a + (b - a) * share for a, b in zip(centre, towards, strict=True)))
    (south, west), (north, east) = geo.Near(centre, 0, geo.distance(centre, point)).box()
    assert south <= point.latitude <= north
    sides = west <= point.longitude, point.longitude <= east
    assert all(sides) if west <= east else any(sides)


def test_distances_are_along_great_circles():
    quarter = math.pi / 2 * geo.EARTH_RADIUS
    assert geo.distance(geo.Point(45, 0), geo.Point(45, 180)) == pytest.approx(quarter)
    assert geo.distance(geo.Point(0, 135), geo.Point(0, -135)) == pytest.approx(quarter)
