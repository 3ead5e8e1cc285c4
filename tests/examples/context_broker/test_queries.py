import pytest

from tests.examples.context_broker.support import Client


@pytest.fixture(scope="module")
def town(server):
    town = Client(server, "town")
    town.put("a", type="Room", t=10, color="red", tags=["x", "y"], on=True, size={"w": 2, "a.b": 1})
    town.put("b", type="Room", t=20.5, color="light,green", on=False, **{"geo.x:y": 1})
    town.put("c", type="Car", t="20", color="brown", seen=("DateTime", "2018-12-05T14:00:00Z"))
    town.put("d", type="Car", t=None, on=1, note="it's; <fine>")
    accurate = {"t": {"value": 10, "metadata": {"accuracy": {"value": 0.5}}}}
    town.ok("PATCH", "/v2/entities/a/attrs", accurate)
    # A degree of latitude is 111.2 km.
    town.put("a", type="Room", at=("geo:point", "40.02, -3"))
    town.put("b", type="Room", at=("geo:json", {"type": "Point", "coordinates": [-3, 40.01]}))
    town.put("c", type="Car", at=("geo:point", "41,-3"))
    return town


def near(limits):
    return {"georel": f"near;{limits}", "geometry": "point", "coords": "40,-3"}


@pytest.mark.parametrize(
    ("q", "found"),
    {
        "t==10": "a",
        "t:10.0": "a",
        "t <17.0": "a",
        "t>=10;t<=20.5": "ab",
        "t==20": "",
        "t=='20'": "c",
        "t!=10": "bcd",
        "t==10..21": "ab",
        "t!=15..21": "acd",
        "t==null": "d",
        "on==true": "a",
        "on==1": "d",
        "color==red,'light,green'": "ab",
        "color!=red,brown": "b",
        "color>c": "ab",
        "color~=ow": "c",
        "color~=^(red|light)": "ab",
        "note~='; <'": "d",
        "tags==y": "a",
        "tags!=y": "",
        "size.w>1": "a",
        "size.'a.b'": "a",
        "'geo.x:y'==1": "b",
        "color": "abc",
        "!color": "d",
        "!size.h": "abcd",
        "seen==2018-12-05T15:00:00+01:00": "c",
        "seen==2018-12-05..2018-12-06": "c",
        "seen>2018-12-05T14:00:00Z": "",
        "dateCreated>2020-01-01": "abcd",
    }.items(),
)
def test_q_chooses_by_value(town, q, found):
    assert town.ids(q=q) == list(found)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"id": "c,a,z"}, "ac"),
        ({"type": "Car"}, "cd"),
        ({"idPattern": "^[b-c]", "typePattern": "oo"}, "b"),
        ({"mq": "t.accuracy<1"}, "a"),
        (near("maxDistance:1111"), ""),
        (near("maxDistance:1113"), "b"),
        (near("maxDistance:200000"), "bac"),
        (near("minDistance:2000;maxDistance:3000"), "a"),
        (near("minDistance:2000") | {"orderBy": "!geo:distance"}, "ca"),
        ({"orderBy": "t"}, "dabc"),
        ({"orderBy": "type,!id"}, "dcba"),
        ({"orderBy": "!color", "limit": 2, "offset": 1}, "bc"),
    ],
)
def test_parameters_choose_and_order(town, query, found):
    assert town.ids(**query) == list(found)


def test_a_query_may_come_as_a_body(town):
    entities = [{"id": "a", "type": "Car"}, {"id": "b"}, {"idPattern": ".*", "type": "Car"}]
    body = {"entities": entities, "expression": {"q": "color"}, "attrs": ["t"]}
    assert town.ok("POST", "/v2/op/query", body, options="values").json == [[20.5], ["20"]]


def test_pages_cover_all_in_the_order_of_creation(ngsi):
    names = [f"e{number}" for number in range(45, 0, -1)]
    ngsi.ok(
        "POST", "/v2/op/update", {"actionType": "append", "entities": [{"id": x} for x in names]}
    )
    ngsi.put("e30", changed=True)
    assert [x for offset in (0, 20, 40, 60) for x in ngsi.ids(offset=offset)] == names
    assert ngsi.ok("GET", "/v2/entities/", options="count").headers["Fiware-Total-Count"] == "45"


def test_a_pattern_that_would_backtrack_for_ever_is_answered(ngsi):
    ngsi.put("a" * 255 + "!", text="a" * 100_000 + "!")
    assert ngsi.ids(idPattern="^(a+)+$") == ngsi.ids(q="text~=^(a|a?)+$") == []
