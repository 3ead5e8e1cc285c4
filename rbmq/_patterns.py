"""How well-formed patterns relate to each other. A topic is a pattern with no wildcard."""


def overlap(first: str, second: str) -> bool:
    """Whether some topic matches both."""
    left, right = first.split("."), second.split(".")
    for mine, theirs in zip(left, right, strict=False):
        if ">" in (mine, theirs):
            return True
        if mine != theirs and "*" not in (mine, theirs):
            return False
    return len(left) == len(right)
