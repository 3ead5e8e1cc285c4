"""A subscription's notifications come in order, so a last one shows that no other was sent."""

import time
from datetime import UTC, datetime

import pytest

from tests.examples.context_broker.support import Client, Receiver, terms
from tests.support.waiting import until


def counters(ngsi, subscription):
    return ngsi.get(subscription)["notification"]


def test_the_subscription_of_the_thesis(ngsi, receiver):
    ngsi.at("/madrid").put("stars25", type="TESS", visual_magnitude=20.89, nelm=6.1, height=626)
    condition = {"attrs": ["visual_magnitude"], "expression": {"q": "visual_magnitude <17.0"}}
    wanted = {"attrs": ["visual_magnitude", "nelm"], "attrsFormat": "normalized"}
    entities = [{"id": "stars25", "type": "TESS"}]
    path = ngsi.subscribe(receiver.url, entities=entities, condition=condition, notification=wanted)
    for name, magnitude in [("stars25", 22.89), ("stars26", 15), ("stars25", 16.5)]:
        ngsi.at("/madrid").put(name, type="TESS", visual_magnitude=magnitude)
    headers, body = receiver.accepted.next()
    data = {"id": "stars25", "type": "TESS"}
    data["visual_magnitude"] = {"type": "Number", "value": 16.5, "metadata": {}}
    data["nelm"] = {"type": "Number", "value": 6.1, "metadata": {}}
    assert body == {"subscriptionId": path.split("/")[-1], "data": [data]}
    assert (headers["Fiware-Service"], headers["Fiware-ServicePath"]) == (ngsi.service, "/madrid")
    assert headers["Ngsiv2-AttrsFormat"] == "normalized"
    assert until(lambda: counters(ngsi, path).get("lastSuccessCode")) == 204
    assert counters(ngsi, path)["timesSent"] == 1


def test_only_a_real_change_of_a_watched_attribute_notifies(ngsi, receiver):
    ngsi.subscribe(receiver.url, condition={"attrs": ["a"]})
    for values in ({"a": 1}, {"a": 1.0}, {"b": 1}, {"a": 1, "b": 2}, {"a": True}):
        ngsi.put("e", **values)
    ngsi.ok("PATCH", "/v2/entities/e/attrs", {"a": True, "b": 3}, options="keyValues,forcedUpdate")
    ngsi.ok("DELETE", "/v2/entities/e/attrs/a")
    ngsi.ok("DELETE", "/v2/entities/e")
    ngsi.put("e", a="last")
    seen = [(each.get("a"), each.get("b")) for each in receiver.take(5)]
    assert seen == [(1, None), (True, 2), (True, 3), (None, 3), ("last", None)]


def test_alteration_types_choose_the_occasions(ngsi, receiver):
    condition = {"alterationTypes": ["entityUpdate", "entityDelete"]}
    ngsi.subscribe(receiver.url, condition=condition, notification={"attrs": ["alterationType"]})
    for value in (1, 1, 2):
        ngsi.put("e", a=value)
    ngsi.ok("DELETE", "/v2/entities/e")
    assert receiver.take(3, "alterationType") == ["entityUpdate", "entityChange", "entityDelete"]


WAS = {"previousValue": {"type": "Number", "value": 1}}


@pytest.mark.parametrize(
    ("wanted", "sent"),
    [
        ({"exceptAttrs": ["a"]}, {"b": 1}),
        ({"onlyChangedAttrs": True}, {"a": 2}),
        ({"attrs": ["b", "z"], "covered": True}, {"b": 1, "z": None}),
        (
            {"attrs": ["a"], "metadata": ["previousValue"], "attrsFormat": "normalized"},
            {"a": {"type": "Number", "value": 2, "metadata": WAS}},
        ),
    ],
)
def test_a_notification_has_what_was_asked_for(ngsi, receiver, wanted, sent):
    ngsi.put("e", a=1, b=1)
    ngsi.subscribe(receiver.url, notification=wanted)
    ngsi.put("e", a=2, b=1)
    assert receiver.take(1) == [{"id": "e", "type": "Thing"} | sent]


def test_what_the_filter_cannot_say_is_still_checked(ngsi, receiver):
    near = {"georel": "near;maxDistance:1200", "geometry": "point", "coords": "0,180"}
    condition = {"expression": {"q": "tags==x"} | near}
    ngsi.at("/a/#").subscribe(receiver.url, entities=[{"idPattern": "^ok"}], condition=condition)
    good = {"tags": ["x"], "at": ("geo:point", "0,-179.99")}
    here = ngsi.at("/a/b")
    here.put("no", **good)
    here.put("ok-tags", **good | {"tags": ["y"]})
    here.put("ok-corner", **good | {"at": ("geo:point", "0.01,179.99")})
    ngsi.at("/ab").put("ok-path", **good)
    Client(ngsi.server, "elsewhere", "/a").put("ok-service", **good)
    here.put("ok", **good)
    assert receiver.take(1, "id") == ["ok"]


def test_each_change_is_judged_by_the_terms_of_its_time(ngsi, receiver):
    path = ngsi.subscribe(receiver.url, condition={"expression": {"q": "side==0"}})
    for turn in range(1, 9):
        entities = [{"id": f"{turn}-{side}", "side": side} for side in (0, 1)]
        batch = {"actionType": "append", "entities": entities}
        ngsi.ok("POST", "/v2/op/update", batch, options="keyValues")
        subject = terms("", condition={"expression": {"q": f"side=={turn % 2}"}})["subject"]
        ngsi.ok("PATCH", path, {"subject": subject})
    assert receiver.take(8, "id") == [f"{turn}-{(turn - 1) % 2}" for turn in range(1, 9)]


@pytest.mark.parametrize(
    ("off", "status", "on"),
    [
        ({"status": "inactive"}, "inactive", {"status": "active"}),
        ({"expires": "2018-12-05T14:00:00.00Z"}, "expired", {"expires": ""}),
    ],
)
def test_a_subscription_that_is_off_misses_changes(ngsi, receiver, off, status, on):
    path = ngsi.subscribe(receiver.url, **off)
    assert ngsi.get(path)["status"] == status
    ngsi.put("missed")
    ngsi.ok("PATCH", path, on)
    ngsi.put("heard")
    assert receiver.take(1, "id") == ["heard"]


def test_throttling_discards_what_comes_too_soon(ngsi, receiver):
    path = ngsi.subscribe(receiver.url, throttling=3600)
    for number in range(3):
        ngsi.put("e", n=number)
    ngsi.ok("PATCH", path, {"throttling": 0})
    ngsi.put("e", n=3)
    assert receiver.take(2, "n") == [0, 3]


@pytest.mark.slow
def test_throttling_and_expiry_follow_the_clock(ngsi, receiver, own):
    ending, end = own(Receiver()), time.time() + 1
    ngsi.subscribe(receiver.url, throttling=1)
    path = ngsi.subscribe(ending.url, expires=datetime.fromtimestamp(end, UTC).isoformat())
    ngsi.put("early")
    time.sleep(1.01)
    ngsi.put("late")
    assert receiver.take(2, "id") == ["early", "late"]
    assert ngsi.get(path)["status"] == "expired"
    ngsi.ok("PATCH", path, {"expires": ""})
    ngsi.put("last")
    assert "late" not in ending.take_until("id", "last")


def test_subscriptions_are_listed_edited_and_deleted(ngsi, receiver):
    first, second = ngsi.subscribe(receiver.url), ngsi.at("/a").subscribe(receiver.url)
    listed = ngsi.ok("GET", "/v2/subscriptions", options="count", offset=1)
    assert (listed.json, listed.headers["Fiware-Total-Count"]) == ([ngsi.get(second)], "2")
    assert ngsi.at("/a").get("/v2/subscriptions") == listed.json
    ngsi.ok("PATCH", first, ngsi.get(first) | {"description": "edited"})
    assert ngsi.get(first)["description"] == "edited"
    assert ngsi.request("PATCH", first, {"throttling": "x"}).error == (400, "BadRequest")
    assert Client(ngsi.server, "other").request("DELETE", first).error == (404, "NotFound")
    ngsi.ok("DELETE", first)
    assert ngsi.request("GET", first).error == (404, "NotFound")


def test_receivers_that_fail_or_hang_hold_up_only_their_own(ngsi, receiver, own):
    failing, hanging = own(Receiver(503)), own(Receiver())
    hanging.awake.clear()
    path = ngsi.subscribe(failing.url)
    ngsi.subscribe(hanging.url, notification={"http": {"url": hanging.url, "timeout": 600_000}})
    ngsi.subscribe(receiver.url)
    for number in range(5):
        ngsi.put("e", n=number)
    assert receiver.take(5, "n") == [0, 1, 2, 3, 4]
    assert "503" in until(lambda: counters(ngsi, path).get("lastFailureReason"))
    failing.status = 204
    hanging.awake.set()
    assert failing.take(5, "n") == hanging.take(5, "n") == [0, 1, 2, 3, 4]
    assert "failsCounter" not in counters(ngsi, path)


def test_a_notification_that_is_rejected_is_not_sent_again(ngsi, own):
    picky = own(Receiver(400))
    ngsi.subscribe(picky.url)
    ngsi.put("first")
    ngsi.put("second")
    assert [body["data"][0]["id"] for _, body in picky.asked.take(2)] == ["first", "second"]


@pytest.mark.slow
def test_waiting_notifications_go_to_a_corrected_url(ngsi, receiver, own):
    hanging = own(Receiver())
    hanging.awake.clear()
    path = ngsi.subscribe("", notification={"http": {"url": hanging.url, "timeout": 50}})
    ngsi.put("e")
    assert until(lambda: counters(ngsi, path).get("lastFailureReason")) == "no answer within 0.05 s"
    ngsi.ok("PATCH", path, {"notification": terms(receiver.url)["notification"]})
    assert receiver.take(1, "id") == ["e"]
