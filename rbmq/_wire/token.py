"""A user's secret, as clients and the broker take it."""

from rocketnet._core import UsageError

MOST_BYTES = 512


class Token(str):
    """It does not show in the repr of whatever holds it."""

    def __repr__(self) -> str:
        return "<token>"


def token_of(text: object) -> Token | None:
    """Space around it is no part of it, so a file's last newline changes nothing."""
    if text is None:
        return None
    if not isinstance(text, str):
        raise TypeError(f"a token is a str, not {type(text).__name__}")
    if not (text := text.removeprefix("\ufeff").strip()):
        raise UsageError("the token is empty")
    if not text.isprintable():
        raise UsageError("the token is not one line of printable text")
    if len(text.encode()) > MOST_BYTES:
        raise UsageError(f"the token is longer than {MOST_BYTES} bytes")
    return Token(text)
