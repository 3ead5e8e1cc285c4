"""Random filters and headers, and SQLite as the judge of which match."""

import sqlite3

NUMBERS = [0, 1, -1, 2, 3, 5, 60, 61, -0.0, 0.5, 1.0, 2.5, 60.0, 1e-300, 1e300, -1e300]
# Where integers and doubles part ways.
NUMBERS += [2**53 - 1, 2**53, 2**53 + 1, 2.0**53, -(2**53) - 1, 2**63 - 1, 2.0**63, -(2**63) + 1]
TEXTS = ["", "a", "A", "ab", "abc", "abab", "b", "it's", "é", "éa", "日本", "a%", "a_", "a" * 70]
PATTERNS = ["", "%", "_", "a", "a%", "ab%", "%b", "%a%", "a_", "_a", "a%b%", "é%", "__", "%_%_"]
PATTERNS += ["a!%", "a!_", "a" * 63 + "%", "a" * 66 + "%", "%ab"]
VALUES = {"number": NUMBERS, "text": TEXTS, "truth": [True, False]}
# Each header mostly has one type, so that most tests are not NULL.
NAMES = {"n": "number", "m": "number", "k": "number", "s": "text", "t-1": "text", "b": "truth"}


def sort_of(value):
    kinds = {bool: "truth", str: "text", bytes: "blob"}
    return kinds.get(type(value), "number")


def random_value(dice, name):
    return dice.choice(VALUES[NAMES[name] if dice.random() < 0.9 else dice.choice(list(VALUES))])


def random_headers(dice):
    headers = {name: random_value(dice, name) for name in NAMES if dice.random() < 0.8}
    if dice.random() < 0.05:
        headers[dice.choice(list(NAMES))] = dice.choice([b"a", float("inf"), float("-inf")])
    return headers


def literal(value):
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


def column(name, sort):
    """SQLite orders values of different types, where a filter says NULL. So each header has a
    column for each type, and a test reads the one that its literal has."""
    return f'"{name} {sort}"'


def random_test(dice):
    """A test as a filter, and for SQLite."""
    name, no = dice.choice(list(NAMES)), dice.choice(["", "", "NOT "])
    quoted, value = f'"{name}"', random_value(dice, name)
    text, cell = literal(value), column(name, sort_of(value))
    sign = dice.choice(["=", "=", "=", "<>", "!=", "<", "<=", ">", ">="])
    match dice.randrange(12):
        case 0:
            cells = ", ".join(column(name, sort) for sort in (*VALUES, "blob"))
            return f"{quoted} is {no}Null", f"coalesce({cells}) IS {no}NULL"
        case 1 | 2:
            items = [random_value(dice, name) for _ in range(dice.choice([1, 2, 3, 9]))]
            each = " OR ".join(f"{column(name, sort_of(v))} = {literal(v)}" for v in items)
            return f"{quoted} {no}IN ({', '.join(map(literal, items))})", f"{no}({each})"
        case 3 | 4:
            high = random_value(dice, name)
            ends = f"{cell} >= {text} AND {column(name, sort_of(high))} <= {literal(high)}"
            return f"{quoted} {no}BETWEEN {text} AND {literal(high)}", f"{no}({ends})"
        case 5:
            escape = dice.choice(["", " ESCAPE '!'"])
            like = f"{no}LIKE {literal(dice.choice(PATTERNS))}{escape}"
            return f"{quoted} {like}", f"{column(name, 'text')} {like}"
        case 6:
            other = dice.choice(list(NAMES))
            pairs = (f"{column(name, s)} {sign} {column(other, s)}" for s in (*VALUES, "blob"))
            return f'{quoted} {sign} "{other}"', f"coalesce({', '.join(pairs)})"
        case 7:
            return dice.choice([(quoted, column(name, "truth")), ("TRUE", "1"), ("false", "0")])
        case 8:
            return f"{text} {sign} {quoted}", f"{text} {sign} {cell}"
    return f"{quoted}{sign}{text}", f"{cell} {sign} {text}"


def random_filter(dice, depth=3):
    if not depth or dice.random() < 0.25:
        return random_test(dice)
    if dice.random() < 0.15:
        return tuple(f"NOT ({each})" for each in random_filter(dice, depth - 1))
    parts = [random_filter(dice, depth - 1) for _ in range(dice.randint(2, 4))]
    words = [dice.choice([" AND ", " and ", " AND ", " OR "]) for _ in parts[1:]]
    return tuple(
        "(" + "".join(word + part for word, part in zip(["", *words], side, strict=True)) + ")"
        for side in zip(*parts, strict=True)
    )


class Judge:
    def __init__(self, events):
        self._database = sqlite3.connect(":memory:")
        self._database.execute("PRAGMA case_sensitive_like = ON")
        cells = [(name, sort) for name in NAMES for sort in (*VALUES, "blob")]
        self._database.execute(
            f"CREATE TABLE events ({', '.join(column(*each) for each in cells)})"
        )
        rows = [
            [event.get(n) if n in event and sort_of(event[n]) == s else None for n, s in cells]
            for event in events
        ]
        self._database.executemany(
            f"INSERT INTO events VALUES ({','.join('?' * len(cells))})", rows
        )

    def matches(self, sql):
        """The numbers of the events for which it is true."""
        query = f"SELECT rowid - 1 FROM events WHERE {sql} ORDER BY rowid"
        return [number for (number,) in self._database.execute(query)]

    def close(self):
        self._database.close()
