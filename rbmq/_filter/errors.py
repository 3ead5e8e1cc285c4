"""Says what is wrong with a filter, and points at the place."""

import unicodedata

import lark

from rbmq._wire.errors import InvalidFilter

_CONTEXT = 40
_QUOTES = "text goes in 'straight single quotes', and a header's name may go in \"double\" ones"
_CHARACTERS = {
    "'": "this text has no closing quote; a quote inside it is written twice, as in 'it''s'",
    '"': "this name has no closing quote",
    "&": "write AND",
    "|": "write OR",
    "!": "write NOT, or != between two values",
    "[": "a list goes in parentheses",
    ";": "a filter is one condition, with no semicolon",
}
_CHARACTERS |= dict.fromkeys("`\u2018\u2019\u201c\u201d", _QUOTES)
_SIGNS = 'there is no arithmetic, and a name with such a sign is quoted, as in "trace-id"'
_CHARACTERS |= dict.fromkeys("+-*/%.:", _SIGNS)
_CHARACTERS |= dict.fromkeys("0123456789", "this is not a number; quote it if it is text or a name")
_KEYWORDS = {"_OR", "_AND", "_IN", "_BETWEEN", "_LIKE", "_ESCAPE", "_IS"}
# What is missing, by the first of these that could have come.
_WANTED = {
    "NAME": "a header's name or a value",
    "NUMBER": "a value",
    "TEXT": "text in single quotes",
    "LEFT": "a list in parentheses",
    "NULL": "NULL",
    "COMPARISON": "a comparison, AND or OR",
    "_COMMA": "a comma or a closing parenthesis",
    "_RIGHT": "AND, OR or a closing parenthesis",
    "_BETWEEN": "IN, BETWEEN or LIKE",
    "_OR": "AND or OR",
    "_AND": "AND",
}


def invalid(where: str, place: int, problem: str) -> InvalidFilter:
    start, end = max(0, place - _CONTEXT), place + _CONTEXT
    before = ("..." if start else "") + _shown(where[start:place])
    after = _shown(where[place:end]) + ("..." if end < len(where) else "")
    width = sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in before)
    return InvalidFilter(
        f"bad filter at character {place + 1}: {problem}\n    {before}{after}\n    {' ' * width}^"
    )


def unexpected(where: str, error: lark.UnexpectedInput) -> InvalidFilter:
    if not isinstance(error, lark.UnexpectedToken):
        place = error.pos_in_stream or 0
        return invalid(where, place, _CHARACTERS.get(where[place], "this has no meaning here"))
    if not where.strip():
        return InvalidFilter("the filter is empty; pass None for no filter")
    token, accepted = error.token, error.accepts or error.expected
    wanted = next((words for kind, words in _WANTED.items() if kind in accepted), "the end")
    if token.type == "$END":
        closing = "_RIGHT" in accepted
        wanted = "a closing parenthesis" if closing else wanted
        return invalid(where, len(where.rstrip()), f"it ends where it needs {wanted}")
    place, problem = token.start_pos or 0, f"expected {wanted}"
    if where[:place].endswith("=") and token == "=":
        problem = "write one = for equality"
    elif token.type in ("NUMBER", "PARAMETER") and token[0] in "+-:":
        problem = _SIGNS
    elif token.type in _KEYWORDS and "NAME" in accepted:
        problem += f'; a header that is called {token} is written "{token}"'
    elif token.type in ("NAME", "QUOTED_NAME") and "TEXT" in accepted:
        problem += f"; {_QUOTES}"
    elif where[:place].strip().lower() == "where":
        place, problem = 0, "leave the word WHERE out"
    elif token.type == "LEFT" and "COMPARISON" in accepted:
        problem = "there are no functions"
    return invalid(where, place, problem)


def _shown(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(" " if each.isspace() else each if each.isprintable() else "?" for each in text)
