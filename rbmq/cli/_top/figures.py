"""Numbers in a few characters. A rate that is not known yet is None."""


def amount(number: float | None) -> str:
    if number is None:
        return "-"
    if 0 < number < 9.95 and isinstance(number, float):
        return f"{number:.1f}"
    return f"{number:,.0f}" if number < 9999.5 else _scaled(number / 1000, 1000, "kMGTPE")


def size(number: float | None) -> str:
    if number is None:
        return "-"
    if number < 999.5:
        return f"{number:.0f} B"
    return _scaled(number / 1024, 1024, "KMGTPE", gap=" ") + "iB"


def span(seconds: float) -> str:
    for unit, length in [("d", 86400), ("h", 3600), ("min", 60), ("s", 1)]:
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 0.1 else "<0.1 s"


def _scaled(number: float, step: int, prefixes: str, gap: str = "") -> str:
    while number >= 999.5 and len(prefixes) > 1:
        number, prefixes = number / step, prefixes[1:]
    return f"{number:.{1 if number < 99.95 else 0}f}{gap}{prefixes[0]}"
