"""The hosts that webhooks may call."""

import re
from collections.abc import Iterable

from yarl import URL

from examples.context_broker.ngsi.errors import BadRequest, shown

# Nothing before the path that two parsers could read differently: no user, escape or backslash.
_AUTHORITY = r"(?:[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?"
_URL = re.compile(rf"https?://{_AUTHORITY}(?:[/?][^\x00-\x20\x7f]*)?", re.ASCII | re.IGNORECASE)


def place(text: str) -> tuple[str, int | None]:
    """The host and the port of `HOST` or `HOST:PORT`."""
    if not re.fullmatch(_AUTHORITY, text, re.ASCII | re.IGNORECASE):
        raise ValueError(f"{shown(text)} is not HOST or HOST:PORT")
    url = URL(f"//{text}")
    return str(url.raw_host), url.explicit_port


class AllowList:
    def __init__(self, places: Iterable[tuple[str, int | None]]) -> None:
        self._places = frozenset(places)

    def checked(self, text: str) -> URL:
        """Returns the parsed URL, so that what is called is what was checked."""
        try:
            url = URL(text) if _URL.fullmatch(text) else None
        except ValueError:
            url = None
        if url is None:
            raise BadRequest(f"{shown(text)} is not an http or https URL without a user name")
        if self._places.isdisjoint({(url.raw_host, url.port), (url.raw_host, None)}):
            wanted = f"{url.host_subcomponent}:{url.port}"
            raise BadRequest(
                f"webhooks may not call {wanted}; start the context broker with --allow {wanted}"
            )
        return url
