"""A seeded trading session with the published shape of a real one. See docs/market.md."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from examples.market import xdp


class Service(NamedTuple):
    packets_a_day: int
    message_size: int
    messages_a_packet: float


# The packets are the study's. The other two give its bytes for each service, and 5.05 overall.
SERVICES = {
    101: Service(69_943, 88, 2.03),  # reference data
    102: Service(4_450_056, 52, 1.0),  # trades
    103: Service(28_504_078, 48, 7.33),  # quotes
    104: Service(28_762_398, 64, 4.31),  # orders
    105: Service(649_279, 52, 2.3),  # trades in warrants
    106: Service(15_731_559, 48, 3.58),  # quotes for warrants
    107: Service(623_355, 72, 4.07),  # indices
}
TRADES = (102, 105)
SYMBOLS = 1000
OPENING_MS = 8 * 3600 * 1000
# The study's excerpt has 9.99 million distinct packets in 125 minutes.
PACKETS_A_SECOND = 9_990_000 / 7500
# It replayed 20.1 million frames at 40 Mbit/s, each with 287.53 bytes and 42 of headers.
REPLAY_RATE = round(40e6 / 8 / (287.53 + 42) * 9.99 / 20.1)
# The chances that a message names the symbol before it: within a packet, and at the start of one.
_STAY_WITHIN, _STAY_ACROSS = 0.815, 0.65
_POPULARITY = list(itertools.accumulate(1 / rank for rank in range(1, SYMBOLS + 1)))


class Quote(NamedTuple):
    """What a message says, whatever its service."""

    symbol: int
    time: int
    price: int
    volume: int


class Sent(NamedTuple):
    """A packet as the exchange made it, and what it put in."""

    service: int
    number: int
    datagram: bytes
    quotes: list[Quote]


def session(seconds: float, seed: int) -> Iterator[Sent]:
    """That much of the exchange's time. Two empty packets end each service."""
    chance = random.Random(seed)
    services = list(SERVICES)
    shares = list(itertools.accumulate(each.packets_a_day for each in SERVICES.values()))
    numbers = {service: itertools.count(1) for service in services}
    last_symbol = dict.fromkeys(services, 1)
    prices = {symbol: chance.randrange(50_000, 2_000_000) for symbol in range(1, SYMBOLS + 1)}

    def send(service: int, time: int, quotes: list[Quote]) -> Sent:
        size, number = SERVICES[service].message_size, next(numbers[service])
        messages = [xdp.MESSAGE.pack(size, service, *quote).ljust(size, b"\0") for quote in quotes]
        return Sent(service, number, xdp.pack(service, number, time, messages), quotes)

    elapsed = 0.0
    while (elapsed := elapsed + chance.expovariate(PACKETS_A_SECOND)) < seconds:
        (service,) = chance.choices(services, cum_weights=shares)
        time, symbol, quotes = OPENING_MS + int(elapsed * 1000), last_symbol[service], []
        for index in range(_count(SERVICES[service], chance)):
            if chance.random() > (_STAY_WITHIN if index else _STAY_ACROSS):
                (symbol,) = chance.choices(range(1, SYMBOLS + 1), cum_weights=_POPULARITY)
            prices[symbol] = max(100, prices[symbol] + int(chance.gauss(0, 2)) * 50)
            quotes.append(Quote(symbol, time, prices[symbol], 1 + int(chance.expovariate(0.005))))
        last_symbol[service] = symbol
        yield send(service, time, quotes)
    for service in services * 2:
        yield send(service, OPENING_MS + int(seconds * 1000), [])


def _count(service: Service, chance: random.Random) -> int:
    """One message, and each other place that the packet has is filled by chance."""
    places = (xdp.MAX_PACKET - xdp.PACKET_HEADER.size) // service.message_size - 1
    odds = (service.messages_a_packet - 1) / places
    return 1 + sum(chance.random() < odds for _ in range(places))
