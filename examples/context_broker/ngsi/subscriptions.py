"""Subscriptions: how a request gives one, which changes it is about, and what it sends."""

import math
import time
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from examples.context_broker.ngsi import fields
from examples.context_broker.ngsi.entities import Alteration, Change
from examples.context_broker.ngsi.errors import BadRequest
from examples.context_broker.ngsi.selection import Expression, Selection, Selectors, choices
from examples.context_broker.ngsi.views import View

_BY_DEFAULT: list[Alteration] = ["entityCreate", "entityChange"]


class Condition(fields.Strict):
    attrs: fields.Names = ()
    expression: Expression | None = None
    alteration_types: tuple[Alteration, ...] = ()


class Subject(fields.Strict):
    entities: Selectors
    condition: Condition | None = None


class Http(fields.Strict):
    url: Annotated[str, msgspec.Meta(max_length=2048)]
    # In milliseconds. 0 stands for the default.
    timeout: Annotated[int, msgspec.Meta(ge=0, le=1_800_000)] = 0


class Notification(fields.Strict):
    http: Http
    attrs: fields.Names = ()
    except_attrs: fields.Names = ()
    metadata: fields.Names = ()
    attrs_format: Literal["normalized", "keyValues", "values"] = "normalized"
    only_changed_attrs: bool = False
    covered: bool = False


class Terms(fields.Strict):
    """What the subscriber asks for."""

    subject: Subject
    notification: Notification
    description: Annotated[str, msgspec.Meta(max_length=1024)] | None = None
    status: Literal["active", "inactive"] = "active"
    # Empty if it never does.
    expires: str = ""
    throttling: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] = 0

    @property
    def end(self) -> float:
        return datetime.fromisoformat(self.expires).timestamp() if self.expires else math.inf


class Subscription(msgspec.Struct, frozen=True, tag=True):
    id: str
    service: str
    paths: tuple[str, ...]
    created: float
    terms: Terms


class Counters(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """How the attempts to notify a subscriber have gone."""

    times_sent: int = 0
    fails_counter: int = 0
    last_notification: str = ""
    last_success: str = ""
    last_success_code: int = 0
    last_failure: str = ""
    last_failure_reason: str = ""


def read_terms(given: Any, old: Terms | None = None) -> Terms:
    """With `old`, the fields that are given replace its own."""
    parts = fields.convert(given, dict[str, Any], "the subscription")
    parts = (msgspec.to_builtins(old) if old else {}) | parts
    if isinstance(notification := parts.get("notification"), dict):
        # A client that edits what it has fetched sends the counters back.
        counters = Counters.__struct_encode_fields__
        parts["notification"] = {key: x for key, x in notification.items() if key not in counters}
    terms = fields.convert(parts, Terms, "the subscription")
    if terms.expires:
        terms.expires = fields.date(terms.expires, "expires")
    if not terms.subject.entities:
        raise BadRequest("subject.entities is empty")
    wanted, condition = terms.notification, terms.subject.condition or Condition()
    for name in (*condition.attrs, *wanted.attrs, *wanted.except_attrs, *wanted.metadata):
        fields.name(name, "in the subscription, the name")
    if wanted.attrs and wanted.except_attrs:
        raise BadRequest("notification.attrs and exceptAttrs cannot be used together")
    if wanted.covered and not wanted.attrs:
        raise BadRequest("notification.covered needs a list of attrs")
    return terms


def describe(subscription: Subscription, counters: Counters) -> dict[str, Any]:
    terms = subscription.terms
    shown: dict[str, Any] = {"id": subscription.id} | msgspec.to_builtins(terms)
    shown["status"] = "expired" if terms.end <= time.time() else terms.status
    shown["subject"]["condition"] = {"attrs": []} | shown["subject"].get("condition", {})
    usual: dict[str, Any]
    usual = {"attrsFormat": "normalized", "onlyChangedAttrs": False, "covered": False}
    if not terms.notification.except_attrs:
        usual["attrs"] = []
    shown["notification"] = usual | shown["notification"] | msgspec.to_builtins(counters)
    return shown


class Trigger:
    """A subscription's conditions, ready to be applied. Making one checks them."""

    def __init__(self, subscription: Subscription) -> None:
        self.subscription, self.terms = subscription, subscription.terms
        condition = self.terms.subject.condition or Condition()
        pairs = choices(self.terms.subject.entities)
        self.selection = Selection(subscription.paths, pairs, condition.expression or Expression())
        self.attrs = frozenset(condition.attrs)
        self.alterations = set(condition.alteration_types or _BY_DEFAULT)
        if "entityUpdate" in self.alterations:
            self.alterations.add("entityChange")
        if self.terms.status == "inactive":
            self.alterations.clear()
        self.end = self.terms.end

    def fires_on(self, change: Change) -> bool:
        """Whether the change is to be notified, if throttling allows."""
        concerned = change.touched if "entityUpdate" in self.alterations else change.changed
        return (
            change.at < self.end
            and change.alteration in self.alterations
            and not (self.attrs and self.attrs.isdisjoint(concerned))
            and self.selection.includes(change.entity)
        )

    def notification(self, change: Change) -> bytes:
        wanted = self.terms.notification
        left_out = frozenset(wanted.except_attrs)
        if wanted.only_changed_attrs:
            left_out |= change.entity.attrs.keys() - change.changed
        form = wanted.attrs_format
        view = View(form, wanted.attrs, wanted.metadata, change, left_out, wanted.covered)
        data = [view.entity(change.entity)]
        return msgspec.json.encode({"subscriptionId": self.subscription.id, "data": data})
