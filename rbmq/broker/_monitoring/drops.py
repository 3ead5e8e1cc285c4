"""Messages dropped for the subscribers of each name, in counts that stay when a client leaves."""

from collections import OrderedDict
from typing import TypeAlias

from rbmq.broker._routing import Outlet

Name: TypeAlias = tuple[str, str | None]
"""That of a tenant, and of some of its subscribers."""
_MOST_NAMES = 1000


class Drops:
    """It forgets the names whose last drop is longest ago."""

    def __init__(self) -> None:
        self._by_name: OrderedDict[Name, int] = OrderedDict()
        self._counted: dict[Outlet, int] = {}

    def note(self, tenant: str, name: str | None, outlet: Outlet) -> None:
        """Adds what the outlet has dropped since it was last noted."""
        dropped = outlet.stats().dropped
        if new := dropped - self._counted.get(outlet, 0):
            self._counted[outlet] = dropped
            self._by_name[tenant, name] = self._by_name.pop((tenant, name), 0) + new
            if len(self._by_name) > _MOST_NAMES:
                self._by_name.popitem(last=False)

    def note_last(self, tenant: str, name: str | None, outlet: Outlet) -> None:
        """Before the outlet is closed."""
        self.note(tenant, name, outlet)
        self._counted.pop(outlet, None)

    def latest_first(self) -> list[tuple[Name, int]]:
        return list(reversed(self._by_name.items()))
