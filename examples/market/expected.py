"""What ought to come out, computed from what the exchange put in: with no parser and no broker."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from examples.market.bars import Bar
from examples.market.network import Passage
from examples.market.synthetic import TRADES, Quote


def totals(passages: Sequence[Passage], wants: Callable[[int, int], bool]) -> tuple[int, int]:
    """The number and the volume of the messages whose service and symbol are wanted."""
    volumes = [
        quote.volume
        for passage in passages
        if passage.arrives
        for quote in passage.sent.quotes
        if wants(passage.sent.service, quote.symbol)
    ]
    return len(volumes), sum(volumes)


def lost(passages: Sequence[Passage]) -> set[tuple[int, int]]:
    return {(each.sent.service, each.sent.number) for each in passages if not each.arrives}


def bars(passages: Sequence[Passage]) -> list[Bar]:
    minutes: dict[tuple[str, int], list[Quote]] = defaultdict(list)
    for passage in passages:
        if passage.arrives and (service := passage.sent.service) in TRADES:
            for quote in passage.sent.quotes:
                minutes[f"bars.{service}.{quote.symbol}", quote.time // 60_000].append(quote)
    result: list[Bar] = []
    for (topic, minute), quotes in minutes.items():
        prices, volume = [quote.price for quote in quotes], sum(quote.volume for quote in quotes)
        result.append(
            (topic, minute, prices[0], max(prices), min(prices), prices[-1], volume, len(quotes))
        )
    return result
