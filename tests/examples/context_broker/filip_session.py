"""Uses a context broker through FiLiP. It runs in FiLiP's own virtualenv: URL WEBHOOK."""

import sys

from filip.clients.exceptions import BaseHttpClientException
from filip.clients.ngsi_v2 import ContextBrokerClient
from filip.models.base import FiwareHeader
from filip.models.ngsi_v2.context import (
    ContextEntity,
    ContextEntityKeyValues,
    NamedContextAttribute,
    Query,
)
from filip.models.ngsi_v2.subscriptions import Message, Subscription
from filip.utils.cleanup import clear_context_broker


def photometer(number):
    return ContextEntity(
        id=f"stars{number}",
        type="TESS",
        magnitude={"type": "Number", "value": 20 + number / 1000},
        location={"type": "geo:point", "value": f"{number / 100 - 6}, -3"},
    )


def ids(entities):
    return [each.id for each in entities]


def create_and_query(client):
    first = photometer(0)
    assert client.post_entity(first) == "/v2/entities/stars0?type=TESS"
    assert client.get_entity("stars0").model_dump() == first.model_dump()
    client.update(entities=list(map(photometer, range(1, 1200))), action_type="append")
    assert ids(client.get_entity_list()) == [f"stars{number}" for number in range(1200)]
    found = client.get_entity_list(entity_types=["TESS"], q="magnitude<20.002", order_by="!id")
    assert ids(found) == ["stars1", "stars0"]
    near = {"georel": "near;maxDistance:1500", "geometry": "point", "coords": "-5.948,-3"}
    assert ids(client.get_entity_list(**near)) == ["stars5", "stars6", "stars4"]
    query = Query(entities=[{"idPattern": "^stars7.$"}], expression={"q": "magnitude>20.0775"})
    assert ids(client.query(query=query)) == ["stars78", "stars79"]
    assert client.get_entity_types()[0]["count"] == client.get_entity_type("TESS")["count"] == 1200
    assert not client.does_entity_exist("stars-1", "TESS")


def update(client):
    client.post_entity(ContextEntityKeyValues(id="lamp", type="Light", level=1), key_values=True)
    try:
        client.post_entity(ContextEntity(id="lamp", type="Light"))
    except BaseHttpClientException as error:
        refusal = error.response.json()["error"]
    assert refusal == "Unprocessable"
    client.post_entity(ContextEntity(id="lamp", type="Light", mode={"value": "on"}), update=True)
    client.update_entity({"id": "lamp", "type": "Light", "level": 2}, key_values=True)
    client.update_attribute_value(entity_id="lamp", attr_name="mode", value="dim")
    assert client.get_attribute_value("lamp", "mode") == "dim"
    client.update_entity_attribute(
        "lamp", NamedContextAttribute(name="level", type="Number", value=3)
    )
    client.delete_entity_attribute("lamp", "mode")
    assert client.get_entity_attributes("lamp", response_format="keyValues") == {"level": 3}
    client.delete_entity("lamp", "Light")


def subscribe(client, webhook):
    condition = {"attrs": ["magnitude"], "expression": {"q": "magnitude<17.0"}}
    subscription = Subscription(
        subject={"entities": [{"id": "stars25", "type": "TESS"}], "condition": condition},
        notification={"http": {"url": webhook}, "attrs": ["magnitude"]},
        expires="2100-01-01T00:00:00Z",
        throttling=5,
    )
    made = client.post_subscription(subscription)
    assert client.post_subscription(subscription, update=True) == made
    for value in (18, 16.5):
        client.update_attribute_value(entity_id="stars25", attr_name="magnitude", value=value)
    print("updated", flush=True)
    message = Message.model_validate_json(input())
    assert (message.subscriptionId, message.data[0].magnitude.value) == (made, 16.5)
    fetched = client.get_subscription(made)
    fetched.description = "edited"
    client.update_subscription(fetched)
    assert [each.description for each in client.get_subscription_list()] == ["edited"]


def main(url, webhook):
    header = FiwareHeader(service="stars4all", service_path="/madrid")
    with ContextBrokerClient(url, fiware_header=header) as client:
        create_and_query(client)
        update(client)
        subscribe(client, webhook)
        clear_context_broker(cb_client=client)
        assert client.get_entity_list() == client.get_subscription_list() == []


if __name__ == "__main__":
    main(*sys.argv[1:])
