"""What all control messages have in common."""

from typing import Annotated, TypeAlias

import msgspec

MAX_NAME = 255

Name: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
Position: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Shard: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
Bid: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Id: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
StageName: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}-[0-9a-f]{32}\Z")]
"""The id of a writer, and a random part."""


class Control(msgspec.Struct, tag_field="op", tag=str.lower, omit_defaults=True):
    def needs(self) -> str | None:
        """The capability that the peer must have named before it is sent this."""
        return None


class Request(Control, kw_only=True):
    """The broker answers each, in order, with `Ok` or `Refused` under the same `id`."""

    id: Annotated[int, msgspec.Meta(gt=-(1 << 63), le=(1 << 63) - 1)] = 0


class QueueRequest(Request):
    def needs(self) -> str:
        return "queues"
