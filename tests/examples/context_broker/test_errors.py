import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.context_broker.api.app import MAX_BODY
from tests.examples.context_broker.support import ROOT, terms

BAD = (400, "BadRequest")
POINT = {"geometry": "point", "coords": "40,-3"}


@pytest.mark.parametrize(
    "body", [b"", b"{", b'{"id": "a",}', b'{"id": "\xff"}', b'{"id": "\\ud800"}', b'{"a": NaN}']
)
def test_bad_json_is_a_parse_error(ngsi, body):
    assert ngsi.request("POST", "/v2/entities", body).error == (400, "ParseError")


def test_a_number_that_is_too_large_is_refused(ngsi):
    for number in (b"1e999", b"9" * 5000):
        body = b'{"id": "a", "b": {"value": %s}}' % number
        assert ngsi.request("POST", "/v2/entities", body).error == (400, "ParseError")


def test_a_file_with_a_byte_order_mark_is_read(ngsi):
    ngsi.ok("POST", "/v2/entities", '{"id": "a",\r\n"b": {"value": "ñ"}}'.encode("utf-8-sig"))
    assert ngsi.get("/v2/entities/a/attrs/b/value") == "ñ"


@pytest.mark.parametrize("depth", [49, 100_000])
def test_deep_nesting_is_refused(ngsi, depth):
    body = b'{"id": "a", "b": {"value": ' + b"[" * depth + b"]" * depth + b"}}"
    assert ngsi.request("POST", "/v2/entities", body).error == BAD


def test_a_body_may_be_as_large_as_the_limit_and_no_larger(ngsi):
    body, too_large = b'{"id": "a"}'.ljust(MAX_BODY), (413, "RequestEntityTooLarge")
    assert ngsi.request("POST", "/v2/entities", body + b" ").error == too_large
    assert ngsi.request("POST", "/v2/entities", iter([body, b" "])).error == too_large
    assert ngsi.request("POST", "/v2/entities", body).status == 201


def test_an_entity_cannot_grow_without_limit(ngsi):
    ngsi.put("e", a="x" * 900_000)
    ngsi.put("e", b="x" * 900_000)
    grown = ngsi.request("POST", "/v2/entities/e/attrs", {"c": {"value": "x" * 900_000}})
    assert grown.error == (413, "NoResourcesAvailable")
    assert ngsi.ids(q="b;!c") == ["e"]


@pytest.mark.parametrize(
    "entity",
    [
        [],
        {"type": "T"},
        {"id": 1},
        {"id": "a/b"},
        {"id": "a", "type": ""},
        {"id": "a", "b": 1},
        {"id": "a", "b c": {}},
        {"id": "a", "*": {}},
        {"id": "a", "b": {"valeu": 1}},
        {"id": "a", "b": {"metadata": {"c": 1}}},
        {"id": "a", "b": {"value": {"$inc": 1}}},
        {"id": "a", "dateExpires": {"type": "DateTime", "value": "2040-01-01"}},
        {"id": "a", "b": {"type": "DateTime", "value": "2018-13-01"}},
        {"id": "a", "b": {"type": "geo:point", "value": "91, 0"}},
        {"id": "a", "b": {"type": "geo:json", "value": {"type": "Point", "coordinates": ["1", 2]}}},
        {"id": "a", "b": {"type": "geo:line", "value": ["0, 0", "1, 1"]}},
    ],
)
def test_a_bad_entity_is_refused(ngsi, entity):
    assert ngsi.request("POST", "/v2/entities", entity).error == BAD
    assert ngsi.ids() == []


@pytest.mark.parametrize(
    "query",
    [
        *({"q": q} for q in ("", "a=1", "a==", "==1", "a>1,2", "a=='b", "a==1;", "a>true", "!a>1")),
        *({"q": q} for q in ("a==1||b==2", "a==1..x", "a==1..2..3", "a~=(", "a>1e999", "id==a")),
        {"q": "a>2018-12-05T14:00:00 01:00"},
        {"q": ";".join("a" * 101)},
        {"q": "a~=[ab]{300};b~=[ab]{300}"},
        {"mq": "a==1"},
        {"idPattern": r"(a)\1"},
        {"idPattern": ".{900}"},
        {"id": "a", "idPattern": "a"},
        {"id": ""},
        {"georel": "near"},
        {"georel": "near"} | POINT,
        {"georel": "near;maxDistance:-1"} | POINT,
        {"georel": "near;maxDistance:1"} | POINT | {"coords": "nan,0"},
        {"orderBy": "geo:distance"},
        {"limit": 0},
        {"limit": 1001},
        {"offset": -1},
        {"options": "keyValues,values"},
        {"options": "flowControl"},
        {"tpye": "Room"},
    ],
    ids=str,
)
def test_a_bad_query_is_refused(ngsi, query):
    assert ngsi.request("GET", "/v2/entities", **query).error == BAD


def test_what_is_not_supported_says_so(ngsi):
    box = {"georel": "coveredBy", "geometry": "box", "coords": "0,0;1,1"}
    assert ngsi.request("GET", "/v2/entities", **box).error == (422, "NotSupportedQuery")
    assert ngsi.request("GET", "/v2/registrations").error == (404, "NotFound")
    assert ngsi.request("PUT", "/v2/entities", {}).error == (405, "MethodNotAllowed")
    assert ngsi.request("GET", "/v2/entities?type=a&type=b").error == BAD
    assert ngsi.request("GET", "/v2/entities", headers={"Fiware-Service": "a.>"}).error == BAD
    assert ngsi.request("GET", "/v2/entities", {"type": "a"}).error == BAD
    assert ngsi.at("relative").request("GET", "/v2/entities").error == BAD
    packed = ngsi.request("POST", "/v2/entities", b"x", {"Content-Encoding": "gzip"})
    assert packed.error == (415, "UnsupportedMediaType")
    place = {"type": "geo:point", "value": "0,0"}
    twice = ngsi.request("POST", "/v2/entities", {"id": "a", "b": place, "c": place})
    assert twice.error == (413, "NoResourcesAvailable")


@pytest.mark.parametrize(
    "options",
    [
        {"entities": []},
        {"entities": [{"type": "T"}]},
        {"entities": [{"idPattern": "("}]},
        {"condition": {"expression": {"q": "a=1"}}},
        {"condition": {"alterationTypes": ["entityMove"]}},
        {"notification": {"httpCustom": {}}},
        {"notification": {"attrs": ["a"], "exceptAttrs": ["b"]}},
        {"notification": {"attrsFormat": "legacy"}},
        {"status": "oneshot"},
        {"expires": "tomorrow"},
        {"throttling": -1},
    ],
    ids=str,
)
def test_a_bad_subscription_is_refused(ngsi, receiver, options):
    bad = terms(receiver.url, **options)
    assert ngsi.request("POST", "/v2/subscriptions", bad).error == BAD
    assert ngsi.get("/v2/subscriptions") == []


WORDS = st.sampled_from(["id", "type", "value", "metadata", "geo:point", "DateTime", "entities"])
DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(DOCUMENTS, st.lists(st.sampled_from([*"a1'.,;:!<>=~(\0é", "==", "%ff"])).map("".join))
def test_no_input_is_an_internal_error(ngsi, document, text):
    for path in ("entities", "op/update", "op/query", "subscriptions"):
        assert ngsi.request("POST", f"/v2/{path}", json.dumps(document).encode()).status < 500
    assert ngsi.request("POST", "/v2/entities", {"id": "e", "a": document}).status < 500
    assert ngsi.request("GET", "/v2/entities", q=text).status < 500
    assert ngsi.request("GET", "/v2/entities?idPattern=%ff%00%ed%a0%80").status < 500


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "shop.example"},
        {"Host": "127.0.0.1.shop.example:1026"},
        {"Host": "shop.example@localhost"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_a_web_page_can_neither_read_nor_write(ngsi, headers):
    assert ngsi.request("GET", "/v2/entities", headers=headers).error == (403, "Forbidden")
    assert ngsi.request("POST", "/v2/entities", {"id": "a"}, headers).error == (403, "Forbidden")
    assert ngsi.request("GET", "/v2/entities", headers={"Host": "localhost:80"}).json == []


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", ""])
def test_a_form_cannot_pass_for_json(ngsi, kind):
    for path in ("entities", "entities/a/attrs", "op/update", "subscriptions"):
        response = ngsi.request("POST", f"/v2/{path}", {"id": "a"}, {"Content-Type": kind})
        assert response.error == (415, "UnsupportedMediaType")


@pytest.mark.slow
def test_it_listens_on_loopback_only(server):
    command = [*server.command, "--listen=0.0.0.0:0"]
    refused = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "must be a loopback address" in refused.stderr
