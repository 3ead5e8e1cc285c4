"""The headers Fiware-Service, which names a tenant, and Fiware-ServicePath, a place in its tree."""

import re

from examples.context_broker.ngsi.errors import BadRequest, shown

EVERYWHERE = ("/#",)
_MAX_PATHS = 10
_SERVICE = re.compile(r"\w{0,50}", re.ASCII)
_PATH = re.compile(r"(?:/\w{1,50}){0,10}(?:/#)?", re.ASCII)


def service(header: str) -> str:
    if not _SERVICE.fullmatch(header):
        raise BadRequest(f"Fiware-Service {shown(header)} must be at most 50 letters, digits or _")
    return header.lower()


def paths(header: str) -> tuple[str, ...]:
    """Where to search. A path that ends in /# includes all the paths below it."""
    if not header:
        return EVERYWHERE
    given = [each.strip() for each in header.split(",")]
    if len(given) > _MAX_PATHS:
        raise BadRequest(f"Fiware-ServicePath may list at most {_MAX_PATHS} paths")
    for each in given:
        if not each or not _PATH.fullmatch(each.rstrip("/")):
            raise BadRequest(
                f"the service path {shown(each)} must start with /, and have at most 10 levels "
                "of at most 50 letters, digits or _"
            )
    return tuple(each.rstrip("/") or "/" for each in given)


def one_path(header: str) -> str:
    """Where to write."""
    first, *others = paths(header or "/")
    if others or first.endswith("#"):
        raise BadRequest("a change needs a single Fiware-ServicePath, without #")
    return first


def includes(searched: tuple[str, ...], path: str) -> bool:
    return any(
        f"{path}/".startswith(each[:-1]) if each.endswith("#") else path == each
        for each in searched
    )
