"""What NATS clients send as JSON, and how text is made safe for their lines."""

import re
from typing import Annotated, Literal, TypeAlias

import msgspec

Verdict: TypeAlias = Literal["ack", "nak", "term", "progress"]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
SECOND = 1_000_000_000
"""NATS counts in nanoseconds."""
_MOST_TEXT = 380


class Options(msgspec.Struct):
    """Of CONNECT, with nats-server's defaults."""

    verbose: bool = True
    pedantic: bool = True
    echo: bool = True
    headers: bool = False
    no_responders: bool = False
    protocol: int = 0
    name: str = ""
    lang: str = ""
    auth_token: str = ""
    user: str = ""
    password: str = msgspec.field(name="pass", default="")


class Pull(msgspec.Struct, forbid_unknown_fields=True):
    """A request for a consumer's next messages."""

    batch: Annotated[int, msgspec.Meta(lt=1 << 40)] = 1
    """nats-py sends one below 1 when it has more than it wants already. That counts as 1."""
    max_bytes: Count = 0
    expires: Count = 0
    idle_heartbeat: Count = 0
    no_wait: bool = False


def read_object(text: bytes) -> dict[str, object]:
    """Without its nulls, which some clients send for what is not set. No text is an empty one."""
    try:
        members = msgspec.json.decode(text.strip() or b"{}", type=dict[str, object] | None)
    except (RecursionError, UnicodeDecodeError) as error:
        raise msgspec.DecodeError(str(error)) from None
    return {key: value for key, value in (members or {}).items() if value is not None}


def one_line(text: str) -> bytes:
    """Printable ASCII, and short enough for an error or a status."""
    return re.sub(rb"[^ -~]", b"?", text.encode("ascii", "backslashreplace"))[:_MOST_TEXT]
