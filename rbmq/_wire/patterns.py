"""How well-formed patterns relate to each other. A topic is a pattern with no wildcard."""

from collections.abc import Sequence

_MOST_SHOWN = 5


def overlap(first: str, second: str) -> bool:
    """Whether some topic matches both."""
    left, right = first.split("."), second.split(".")
    for mine, theirs in zip(left, right, strict=False):
        if ">" in (mine, theirs):
            return True
        if mine != theirs and "*" not in (mine, theirs):
            return False
    return len(left) == len(right)


def lies_within(pattern: str, others: Sequence[str]) -> bool:
    """Whether every topic that matches `pattern` matches one of `others`."""
    tokens, rests = pattern.split("."), [other.split(".") for other in others]
    while tokens and rests:
        if [">"] in rests:
            return True
        token = tokens[0]
        rests = [rest[1:] for rest in rests if rest and rest[0] in ("*", token)]
        if token != ">":
            del tokens[0]
        elif [] not in rests:  # It may be just this token, and otherwise goes on.
            return False
    return [] in rests


def summary_of(patterns: Sequence[str]) -> str:
    """For the end of a sentence in an error."""
    more = f" and {len(patterns) - _MOST_SHOWN} more" if len(patterns) > _MOST_SHOWN else ""
    return ", ".join(map(repr, patterns[:_MOST_SHOWN])) + more or "no topic"
