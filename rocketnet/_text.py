"""Users' text in errors and log lines: short, and with nothing that a terminal would obey."""

import logging
import re
import reprlib

# Control characters but for tab, line separators, the marks that reorder text, and the
# surrogates that stand for bytes which are not UTF-8.
UNSAFE = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_LONGEST_VALUE = 120
_LONGEST_LINE = 1500


def printable(text: str) -> str:
    """Spell out, as Python does, whatever a terminal would obey and not show."""
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def shorten(text: str, most: int = _LONGEST_VALUE) -> str:
    """It keeps both ends, since a message ends with its way out, and a path with its name."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def safe_line(text: str) -> str:
    """A whole message, whatever went into it."""
    return shorten(printable(shorten(text, _LONGEST_LINE)), _LONGEST_LINE)


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to write out a number of thousands of digits.
        return repr(x) if x.bit_length() <= 256 else f"<a number of {x.bit_length():,} bits>"


_brief = _Brief()
_brief.maxstring = _brief.maxother = _LONGEST_VALUE


def quote(value: object) -> str:
    """The `repr` of a value that may be of any length or depth."""
    return shorten(_brief.repr(value))


def guard_logs(*names: str) -> None:
    """Make these loggers' lines safe to show, whichever handler the program has set up."""
    for name in names:
        logging.getLogger(name).addFilter(_make_safe)


def _make_safe(record: logging.LogRecord) -> bool:
    if (line := safe_line(message := record.getMessage())) != message:
        record.msg, record.args = line, None
    return True
