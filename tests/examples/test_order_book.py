"""The order book without a broker: matching, bad orders, catching up, and the generator."""

import itertools
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.market.book import audit, generator, intake, matching
from examples.market.book.journal import History
from examples.market.book.matching import Book, Refused
from examples.market.book.messages import (
    OUTPUTS,
    Cancel,
    Cancelled,
    Limit,
    Market,
    Prices,
    Rejected,
    Results,
    Trade,
    to_lines,
)
from examples.market.book.worker import Books


def submit(book, *orders):
    return intake.submit(book, "ACME", 0, to_lines(orders))


class NaiveBook:
    """One list in order of arrival, searched in full for every step."""

    def __init__(self):
        self.resting = []  # Of [order, volume left].
        self.accepted = []

    def apply(self, order):
        """Returns the trades and the cancelled volume, or None for a refusal."""
        if isinstance(order, Cancel):
            found = [r for r in self.resting if (r[0].trader, r[0].id) == (order.trader, order.id)]
            self.resting = [each for each in self.resting if each not in found]
            return ([], found[0][1]) if found else None
        if any(each.trader == order.trader and each.id >= order.id for each in self.accepted):
            return None
        self.accepted.append(order)
        trades, left = [], order.volume
        while left and (best := self.best_for(order)):
            volume = min(left, best[1])
            left, best[1] = left - volume, best[1] - volume
            buy, sell = sorted([order, best[0]], key=lambda each: each.side)
            trades.append(Trade(best[0].price, volume, buy.trader, buy.id, sell.trader, sell.id))
            self.resting = [each for each in self.resting if each[1]]
        if isinstance(order, Market):
            return trades, left
        self.resting += [[order, left]] if left else []
        return trades, 0

    def best_for(self, order):
        if order.side == "buy":
            fit = [r for r in self.side("sell") if r[0].price <= getattr(order, "price", math.inf)]
            return min(fit, key=lambda each: each[0].price, default=None)
        fit = [r for r in self.side("buy") if r[0].price >= getattr(order, "price", 0)]
        return max(fit, key=lambda each: each[0].price, default=None)

    def side(self, side):
        return [each for each in self.resting if each[0].side == side]

    def top(self, side, choose):
        price = choose((order.price for order, _ in self.side(side)), default=None)
        return price, sum(left for order, left in self.side(side) if order.price == price)

    def prices(self):
        return Prices(*self.top("buy", max), *self.top("sell", min))


def random_orders(seed, count):
    """With few prices and small volumes, so that ties and exact fills are common."""
    chance = random.Random(seed)
    for step in range(count):
        trader, side = chance.choice("ab"), chance.choice(["buy", "sell"])
        id = step if chance.random() < 0.9 else max(0, step - chance.randrange(4))
        price = chance.randint(1, 6) + 3 * (side == "sell")
        yield chance.choices(
            [
                Limit(trader, id, side, chance.randint(1, 5), price),
                Market(trader, id, side, chance.randint(1, 12)),
                Cancel(trader, max(0, step - chance.randrange(20))),
            ],
            [6, 1, 3],
        )[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_book_equals_a_naive_one_conserves_volume_and_never_crosses(seed):
    book, naive, balance = Book(), NaiveBook(), 0
    source = itertools.islice(generator.orders(str(seed)), 1500)
    for step, order in enumerate(source if seed < 2 else random_orders(seed, 400)):
        before, wanted, results = naive.prices(), naive.apply(order), Results()
        if wanted is None:
            snapshot = book.snapshot()
            with pytest.raises(Refused):
                book.apply(order, results)
            assert (results, book.snapshot()) == (Results(), snapshot)
            continue
        book.apply(order, results)
        cancelled = sum(each.volume for each in results.notices)
        assert (results.trades, cancelled) == wanted
        assert results.prices == [naive.prices()] * (naive.prices() != before)
        balance += getattr(order, "volume", 0) - cancelled
        balance -= 2 * sum(trade.volume for trade in results.trades)
        assert balance == book.resting_volume
        assert (book.prices.bid or 0) < (book.prices.ask or math.inf)
        if step % 37 == 0:
            book = Book.restored(book.snapshot())


def test_the_best_price_trades_first_and_then_the_oldest_order():
    book = Book()
    asks = [("ann", 101), ("bob", 100), ("cy", 100), ("di", 103)]
    submit(book, *(Limit(trader, 1, "sell", 10, price) for trader, price in asks))
    assert submit(book, Limit("eve", 1, "buy", 35, 102)) == Results(
        trades=[
            Trade(100, 10, "eve", 1, "bob", 1),
            Trade(100, 10, "eve", 1, "cy", 1),
            Trade(101, 10, "eve", 1, "ann", 1),
        ],
        prices=[Prices(102, 5, 103, 10)],
    )
    assert submit(book, Market("eve", 2, "buy", 12), Cancel("eve", 1)).notices == [
        Cancelled("eve", 2, 2, "the other side is empty"),
        Cancelled("eve", 1, 5, "on request"),
    ]


GOOD = b'{"type":"limit","trader":"ann","id":5,"side":"buy","volume":10,"price":100}'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"buy 10", "malformed"),
        (GOOD[:-1], "truncated"),
        (GOOD.replace(b"100", b"99.5"), "price"),
        (GOOD.replace(b"100", b'"100"'), "price"),
        (GOOD.replace(b"100", b"9" * 30), "price"),
        (GOOD.replace(b":10,", b":0,"), "volume"),
        (GOOD.replace(b"buy", b"bid"), "side"),
        (GOOD.replace(b"limit", b"market"), "unknown field `price`"),
        (GOOD.replace(b"ann", b"ann\\n"), "trader"),
        (GOOD.replace(b"ann", b"\xff"), "malformed"),
        (b'{"a":' + b"[" * 100_000, "more than 512 bytes"),
        (b'{"a":' + b"[" * 500, "malformed"),
        (GOOD.replace(b'"id":5', b'"id":1'), "duplicate"),
        (b'{"type":"cancel","trader":"ann","id":1}', "'ann' has no order 1"),
        (b'{"type":"cancel","trader":"bob","id":2}', "'bob' has no order 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_order_is_rejected_with_its_cause_and_the_next_is_matched(line, cause):
    book = Book()
    submit(book, Market("ann", 1, "buy", 1), Limit("ann", 2, "sell", 10, 100))
    results = intake.submit(book, "ACME", 7, b"\r\n" + line + b"\r\n" + GOOD)
    (notice,) = results.notices
    assert (notice.offset, notice.line) == (7, 2)
    assert cause in notice.reason
    assert results.trades == [Trade(100, 10, "ann", 5, "ann", 2)]


@pytest.mark.parametrize(
    ("symbol", "data", "cause"),
    [
        ("BRK.B", GOOD, "not a symbol"),
        ("A" * 33, GOOD, "not a symbol"),
        ("ACME", b" \n", "no order"),
        ("ACME", GOOD + b"\n" * (intake.MOST_LINES + 1), "lines; split it"),
        ("ACME", GOOD.ljust(intake.LARGEST_MESSAGE + 1), "bytes; split it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_rejected_whole(symbol, data, cause):
    book = Book()
    (notice,) = intake.submit(book, symbol, 7, data).notices
    assert (notice.offset, notice.line, book.resting_volume) == (7, None, 0)
    assert cause in notice.reason


@given(st.integers(0, len(GOOD)), st.integers(0, 8), st.binary() | st.text().map(str.encode))
def test_any_damage_to_an_order_is_answered(place, size, junk):
    results = intake.submit(Book(), "ACME", 0, GOOD[:place] + junk + GOOD[place + size :])
    assert to_lines(results.notices + results.prices)


def test_a_full_book_still_trades_and_says_what_it_cannot_keep(monkeypatch):
    monkeypatch.setattr(matching, "MOST_RESTING", 2)
    monkeypatch.setattr(matching, "MOST_TRADERS", 1)
    bids = [Limit("ann", id, "buy", 1, 100) for id in range(3)]
    results = submit(Book(), *bids, Market("bob", 0, "sell", 1), Limit("ann", 3, "sell", 1, 100))
    assert results.notices == [
        Cancelled("ann", 2, 1, "the book is full"),
        Rejected(0, 4, "the book already has 1 traders"),
    ]
    assert results.trades == [Trade(100, 1, "ann", 0, "ann", 3)]


@pytest.mark.parametrize("seed", range(5))
def test_whichever_workers_get_a_job_and_however_often_its_entry_is_the_same(seed):
    chance, orders = random.Random(seed), random_orders(seed, 10**9)
    direct, workers, history, kinds = Book(), [Books(), Books(), Books()], History(), set()
    for offset in range(0, 900, 3):
        data = to_lines(itertools.islice(orders, chance.randint(1, 3)))
        results = intake.submit(direct, "ACME", offset, data)
        if chance.random() < 0.1:
            workers[0] = Books()
        tries = chance.choices(workers, k=chance.randint(1, 2))
        entries = [books.match("ACME", offset, data, history) for books in tries]
        for entry in entries:
            assert entry.outputs == {kind: to_lines(getattr(results, kind)) for kind in OUTPUTS}
            kinds.add(entry.is_snapshot)
        assert [history.add(entry) for entry in entries] == [True, False][: len(entries)]
        assert sum(len(data) for _, data in history.jobs) < len(history.snapshot)
    assert kinds == {True, False}


def test_the_generator_follows_the_model_and_its_seed():
    def session(seed):
        return list(generator.messages(2, 25, 10, seed))

    assert session(1) == session(1) != session(2)
    assert [data.count(b"\n") for _, data in session(1)] == [10, 10, 10, 10, 5, 5]
    orders = list(itertools.islice(generator.orders("1"), 20_000))
    book, steps = Book(), set()
    for order, following in itertools.pairwise(orders):
        if isinstance(order, Cancel):
            assert following.id - order.id == 1000
        else:
            assert (f"t{order.id % 10}", order.id - 1000) not in book
        if isinstance(order, Limit) and order.id > 1 and book.prices.bid and book.prices.ask:
            buys = order.side == "buy"
            steps.add(order.price - book.prices.ask if buys else book.prices.bid - order.price)
        book.apply(order, Results())
    assert steps == {1, 2, 3, 4}
    markets = [each for each in orders if isinstance(each, Market)]
    limits = [each for each in orders if isinstance(each, Limit)]
    assert len(markets) + len(limits) < len(orders)
    assert len(markets) / len(limits) == pytest.approx(1, abs=0.05)
    assert statistics.mean(each.side == "buy" for each in limits) == pytest.approx(0.5, abs=0.02)
    assert statistics.mean(m.volume >= 4 for m in markets) == pytest.approx(4**-1.4, rel=0.1)
    logs = [math.log(each.volume) for each in limits]
    assert (statistics.mean(logs), statistics.variance(logs)) == pytest.approx((7, 2), abs=0.1)


def test_the_audit_sees_a_crossed_book_and_a_repeated_trade():
    prices = [Prices(5, 1, 5, 1), Prices(4, 1, 5, 1), Prices(6, 1, 5, 1), Prices(6, 1, None, 0)]
    assert audit.crossings([Results(prices=prices)]) == 2
    book, orders = Book(), [Limit("a", 1, "buy", 5, 9), Market("b", 1, "sell", 2)]
    results = submit(book, *orders)
    assert audit.volumes([to_lines(orders)], [results], [book]).accounted_for == 7
    assert audit.volumes([to_lines(orders)], [results, results], [book]).accounted_for == 11
