"""Sample filters, and events that each pass a chosen number of them."""

import random
from typing import TypeAlias

Event: TypeAlias = dict[str, str | int]

_MOST_EVENTS = 2000


def sample_filters(accounts: int, matches: int, first: int = 0) -> list[str]:
    """`matches` filters for each account. They all differ, and are numbered from `first`."""
    return [
        f"account = 'a{account:07}' AND amount > {-number} AND kind <> 'test'"
        for number in range(first, first + matches)
        for account in range(accounts)
    ]


def sample_events(accounts: int) -> list[Event]:
    """Each passes the filters of one account, and no others."""
    chance = random.Random(0)
    return [
        {"account": f"a{account:07}", "amount": chance.randint(1, 999), "kind": "sale"}
        for account in chance.sample(range(accounts), min(accounts, _MOST_EVENTS))
    ]
