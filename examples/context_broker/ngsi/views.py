"""How entities appear in responses and notifications."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from examples.context_broker.ngsi.entities import Attribute, Change, Entity, Typed, metadata_of

Form = Literal["normalized", "keyValues", "values", "unique"]


def _expanded(names: Sequence[str], own: Sequence[str]) -> list[str]:
    """No names, or `*`, stand for all that are not builtin."""
    names = list(dict.fromkeys(names or ["*"]))
    return list(dict.fromkeys(each for name in names for each in (own if name == "*" else [name])))


def _in_notification(change: Change, attribute: str, name: str) -> Typed | None:
    """The builtin metadata that only notifications have."""
    if attribute not in change.touched:
        return None
    previous = change.touched[attribute]
    if name == "actionType":
        is_deleted = change.alteration == "entityDelete"
        return Typed("Text", "delete" if is_deleted else "update" if previous else "append")
    return previous if name == "previousValue" else None


@dataclass(frozen=True)
class View:
    form: Form = "normalized"
    attrs: Sequence[str] = ()
    metadata: Sequence[str] = ()
    # The rest is for notifications.
    change: Change | None = None
    left_out: frozenset[str] = frozenset()
    # Shows an attribute in `attrs` that the entity lacks as null.
    covered: bool = False

    def entity(self, entity: Entity) -> dict[str, Any] | list[Any]:
        shown = self.attributes(entity)
        return shown if isinstance(shown, list) else {"id": entity.id, "type": entity.type} | shown

    def attributes(self, entity: Entity) -> dict[str, Any] | list[Any]:
        chosen = {
            name: attribute
            for name in _expanded(self.attrs, list(entity.attrs))
            if name not in self.left_out and (attribute := self._find(entity, name))
        }
        if self.form == "normalized":
            return {name: self.attribute(name, each) for name, each in chosen.items()}
        if self.form == "keyValues":
            return {name: each.value for name, each in chosen.items()}
        values = [each.value for each in chosen.values()]
        if self.form == "unique":
            return list({msgspec.json.encode(x, order="sorted"): x for x in values}.values())
        return values

    def attribute(self, name: str, attribute: Attribute) -> dict[str, Any]:
        metadata = {}
        for key in _expanded(self.metadata, list(attribute.metadata)):
            item = metadata_of(attribute, key)
            if item is None and self.change:
                item = _in_notification(self.change, name, key)
            if item:
                metadata[key] = {"type": item.type, "value": item.value}
        return {"type": attribute.type, "value": attribute.value, "metadata": metadata}

    def _find(self, entity: Entity, name: str) -> Attribute | None:
        if attribute := entity.attribute(name):
            return attribute
        if self.change and name == "alterationType":
            return Attribute("Text", self.change.alteration)
        return Attribute("None", None) if self.covered and name not in ("id", "type") else None
