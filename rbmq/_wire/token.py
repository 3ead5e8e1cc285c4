"""A user's secret, as clients and the broker take it."""

from rocketnet._core import UsageError

MOST_BYTES = 512
MOST_TOKENS = 2
"""In one file: the new and the old, while one replaces the other."""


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


def read_tokens(path: str, way_out: str) -> list[str]:
    """One from each line."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line for line in file.read(64 * MOST_BYTES).split("\n") if line.strip()]
        if len(lines) > MOST_TOKENS:
            raise UsageError("it has more than two lines, and each is a token")
        if len(lines) > 1 and any(line.lstrip().startswith("#") for line in lines):
            raise UsageError("a line looks like a comment, and each line is a token")
        return [str(token_of(line)) for line in lines or [""]]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as that, or {way_out}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}; {way_out}") from None
