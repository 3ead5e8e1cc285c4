import pytest

from tests.examples.context_broker.support import Client
from tests.support.waiting import background

# Listing 4.1 of the thesis, in part.
TESS = {
    "type": "TESS",
    "id": "stars25",
    "height": {"value": 626, "type": "int", "metadata": {"unit": {"value": "meters"}}},
    "visual_magnitude": {"value": 20.89, "type": "double"},
    "location": {"value": "40.4246000,-3.5580900", "type": "geo:point"},
}
STARS, METRES = "/v2/entities/stars25", {"unit": {"type": "Text", "value": "meters"}}


@pytest.fixture
def stars(ngsi):
    ngsi.ok("POST", "/v2/entities", TESS)
    return ngsi


def values(ngsi, path=STARS):
    return ngsi.get(f"{path}/attrs", options="keyValues")


def test_an_entity_is_created_once_and_deleted_once(ngsi):
    created = ngsi.request("POST", "/v2/entities", TESS)
    assert (created.status, created.headers["Location"]) == (201, f"{STARS}?type=TESS")
    assert ngsi.get(STARS)["height"] == {"type": "int", "value": 626, "metadata": METRES}
    assert ngsi.request("POST", "/v2/entities", TESS).error == (422, "Unprocessable")
    assert ngsi.request("DELETE", STARS).status == 204
    assert ngsi.request("DELETE", STARS).error == (404, "NotFound")
    assert ngsi.ids() == []


def test_types_follow_from_values_and_dates_are_given_in_utc(ngsi):
    given = {"a": "x", "b": 1.5, "c": True, "d": [1], "e": None, "f": 10**30}
    ngsi.ok("POST", "/v2/entities", {"id": "e"} | given, options="keyValues")
    assert ngsi.get("/v2/entities/e", options="keyValues") == {"id": "e", "type": "Thing"} | given
    types = [each["type"] for each in ngsi.get("/v2/entities/e/attrs").values()]
    assert types == ["Text", "Number", "Boolean", "StructuredValue", "None", "Number"]
    ngsi.put("e", at=("DateTime", "2018-12-05T15:00+01:00"))
    assert values(ngsi, "/v2/entities/e")["at"] == "2018-12-05T14:00:00.000Z"


@pytest.mark.parametrize("odd", ["urn:ngsi-ld:A:1", "{a}%41+b", "a.*.b\\", "x" * 256])
def test_the_location_of_any_id_leads_to_its_entity(ngsi, odd):
    location = ngsi.ok("POST", "/v2/entities", {"id": odd, "type": odd}).headers["Location"]
    assert ngsi.get(location) == {"id": odd, "type": odd}


def test_views_choose_attributes_and_their_form(stars):
    assert stars.get(STARS, attrs="visual_magnitude,height", options="values") == [20.89, 626]
    assert list(stars.get(f"{STARS}/attrs", attrs="dateModified,*,absent")) == [
        *("dateModified", "height", "visual_magnitude", "location")
    ]
    assert list(stars.get(f"{STARS}/attrs/height", metadata="dateCreated")["metadata"]) == [
        "dateCreated"
    ]
    stars.put("e", a=1, b=1, c=True)
    assert stars.get("/v2/entities/e", options="unique") == [1, True]


def test_an_update_keeps_metadata_unless_told_not_to(stars):
    stars.ok("PATCH", f"{STARS}/attrs", {"height": {"value": 1}})
    assert stars.get(f"{STARS}/attrs/height") == {"type": "Number", "value": 1, "metadata": METRES}
    stars.ok("PUT", f"{STARS}/attrs/height", {"value": 2}, options="overrideMetadata")
    assert stars.get(f"{STARS}/attrs/height") == {"type": "Number", "value": 2, "metadata": {}}


def test_each_verb_changes_the_attributes_that_it_may(ngsi):
    def change(method, options="keyValues", **attrs):
        response = ngsi.request(method, f"{STARS}/attrs", attrs, options=options)
        return response.json and response.json["error"], values(ngsi)

    ngsi.put("stars25", a=1)
    assert change("POST", a=2, b=2) == (None, {"a": 2, "b": 2})
    assert change("POST", "keyValues,append", a=3) == ("Unprocessable", {"a": 2, "b": 2})
    assert change("POST", "keyValues,append", a=3, c=3)[0] == "PartialUpdate"
    assert change("PATCH", z=4) == ("Unprocessable", {"a": 2, "b": 2, "c": 3})
    assert change("PATCH", a=4, z=4) == ("PartialUpdate", {"a": 4, "b": 2, "c": 3})
    assert change("PUT", b=5, d=5) == (None, {"b": 5, "d": 5})
    ngsi.ok("DELETE", f"{STARS}/attrs/b")
    assert values(ngsi) == {"d": 5}
    assert ngsi.request("PUT", f"{STARS}/attrs/b", {"value": 1}).error == (404, "NotFound")


def test_a_value_is_read_and_written_alone(stars):
    value, plain = f"{STARS}/attrs/height/value", {"Content-Type": "text/plain"}
    assert stars.request("PUT", value, b'"high"', plain).status == 204
    assert stars.get(f"{STARS}/attrs/height") == {
        "type": "int",
        "value": "high",
        "metadata": METRES,
    }
    assert stars.ok("GET", value).headers["Content-Type"] == "text/plain"
    as_json = {"Accept": "application/json"}
    assert stars.request("GET", value, headers=as_json).error == (406, "NotAcceptable")
    stars.ok("PUT", value, {"a": [1]})
    assert stars.request("GET", value, headers=as_json).json == {"a": [1]}
    moved = stars.request("PUT", f"{STARS}/attrs/location/value", b'"north"', plain)
    assert moved.error == (400, "BadRequest")


def test_an_id_that_two_types_share_needs_its_type(stars):
    stars.put("stars25", type="Other")
    assert stars.request("GET", STARS).error == (409, "TooManyResults")
    assert stars.request("DELETE", STARS).error == (409, "TooManyResults")
    stars.ok("DELETE", STARS, type="Other")
    assert stars.get(STARS)["type"] == "TESS"


def test_services_and_paths_keep_entities_apart(ngsi):
    for name, path in {"root": None, "a": "/a/", "below": "/a/b", "ab": "/ab"}.items():
        ngsi.at(path).put(name)
    assert ngsi.ids() == ["root", "a", "below", "ab"]
    assert ngsi.at("/").ids() == ["root"]
    assert ngsi.at("/a/#").ids() == ["a", "below"]
    assert ngsi.at("/a/b, /ab").ids() == ["below", "ab"]
    assert Client(ngsi.server, ngsi.service.upper()).ids() == ngsi.ids()
    assert Client(ngsi.server, "nowhere").ids() == []
    assert ngsi.request("DELETE", "/v2/entities/a").error == (404, "NotFound")
    assert ngsi.at("/a/#").request("DELETE", "/v2/entities/a").error == (400, "BadRequest")


def test_a_batch_does_what_it_can_and_says_what_it_could_not(ngsi):
    def batch(action, *entities):
        body = {"actionType": action, "entities": entities}
        response = ngsi.request("POST", "/v2/op/update", body, options="keyValues")
        return response.json and response.json["error"]

    assert batch("append", {"id": "a", "x": 1, "y": 1}, {"id": "b", "x": 1}, {"id": "c"}) is None
    assert batch("update", {"id": "z", "x": 2}) == "NotFound"
    assert batch("update", {"id": "z", "x": 2}, {"id": "a", "x": 2}) == "PartialUpdate"
    assert batch("appendStrict", {"id": "a", "x": 3}) == "Unprocessable"
    assert batch("replace", {"id": "b", "z": 4}) is None
    assert batch("delete", {"id": "a", "y": None}, {"id": "c"}) is None
    assert batch("append", {"id": "d"}, {"id": "bad id"}) == "BadRequest"
    assert ngsi.get("/v2/entities", options="keyValues") == [
        {"id": "a", "type": "Thing", "x": 2},
        {"id": "b", "type": "Thing", "z": 4},
    ]


def test_types_are_summed_up(ngsi):
    ngsi.put("a", type="Room", x=1)
    ngsi.put("b", type="Room", x="warm")
    ngsi.put("c", type="Car")
    room = {"attrs": {"x": {"types": ["Number", "Text"]}}, "count": 2}
    assert ngsi.get("/v2/types") == [
        {"type": "Car", "attrs": {}, "count": 1},
        {"type": "Room"} | room,
    ]
    assert ngsi.get("/v2/types/Room") == room
    assert ngsi.get("/v2/types", options="values", offset=1) == ["Room"]
    assert ngsi.request("GET", "/v2/types/Boat").error == (404, "NotFound")


def test_updates_at_the_same_time_lose_none(ngsi):
    calls = [background(ngsi.put, "e", **{f"a{number}": number}) for number in range(20)]
    for call in calls:
        call.result()
    assert values(ngsi, "/v2/entities/e") == {f"a{number}": number for number in range(20)}
