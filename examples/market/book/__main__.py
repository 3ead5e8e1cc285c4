"""Match synthetic orders on a pool of workers, kill some, replay the orders, and check it all."""

import argparse
import contextlib
import dataclasses
import logging
import tempfile
import time

import rbmq
from examples.launch import exit_after, load_config, own_address, parser_for, positive
from examples.market.book import audit, generator
from examples.market.book.exchange import Exchange
from examples.market.book.intake import MOST_LINES
from examples.market.book.journal import Journal
from examples.market.book.matching import Book
from examples.market.book.messages import Cancel, Market, Rejected, Results, to_lines
from examples.market.book.pool import Pool
from examples.market.book.worker import Books
from examples.market.report import check

MISTAKES = [
    ("S1", b'{"type":"limit","trader":"t0","id":1,"side":"buy","volume":5,"price":9.99}'),
    ("S1", to_lines([Market("t0", 0, "buy", 5)])),
    ("S1", to_lines([Cancel("nobody", 7)])),
]


def match_with_kills(exchange: Exchange, jobs: int, workers: int) -> None:
    with Pool(exchange) as pool:
        pool.start(workers)
        print(f"Killing a worker after {pool.await_jobs(jobs // 3)['done']:,} messages.")
        pool.replace_a_worker()
        print(f"Killing the writer after {pool.await_jobs(jobs // 2)['done']:,} messages.")
        pool.replace_the_writer()
        print(f"The queue gave out {pool.await_jobs(jobs)['retries']:,} messages again.")
        pool.finish_writing()


def replay(exchange: Exchange, jobs: int, workers: int) -> float:
    """Returns the seconds until all the output is on disk."""
    exchange.create_logs()
    with Pool(exchange) as pool:
        pool.start(workers)
        start = time.perf_counter()
        pool.await_jobs(jobs)
        pool.finish_writing()
        return time.perf_counter() - start


def final_books(exchange: Exchange, symbols: list[str]) -> list[Book]:
    with exchange.admin() as admin, contextlib.closing(Journal(exchange, admin)) as journal:
        journal.catch_up()
        return [Books().up_to_date(symbol, journal.history(symbol)) for symbol in symbols]


def check_results(exchange: Exchange, found: dict[str, Results], valid: list[bytes]) -> bool:
    rejected = [n for each in found.values() for n in each.notices if isinstance(n, Rejected)]
    for notice in rejected:
        print(f"Rejected message {notice.offset:,}: {notice.reason}")
    volumes = audit.volumes(valid, found.values(), final_books(exchange, list(found)))
    sums = "{:,} = 2 * {:,} + {:,} + {:,}".format(*volumes)
    crossings = audit.crossings(found.values())
    print("\nVolume ordered = 2 * traded + cancelled + resting")
    return all(
        [
            check("Volume", volumes.accounted_for, volumes.ordered, sums),
            check("Crossed books", crossings, 0, str(crossings)),
            check("Rejected orders", len(rejected), len(MISTAKES), str(len(rejected))),
        ]
    )


def run(exchange: Exchange, options: argparse.Namespace) -> bool:
    valid = list(generator.messages(options.symbols, options.orders, options.batch, options.seed))
    messages = valid[: options.symbols] + MISTAKES + valid[options.symbols :]
    count = options.symbols * options.orders + len(MISTAKES)
    exchange.create_logs()
    exchange.send(messages)
    print(f"The log has {count:,} orders in {len(messages):,} messages.", flush=True)

    match_with_kills(exchange, len(messages), options.workers)
    found = exchange.results()
    checks = [check_results(exchange, found, [data for _, data in valid])]
    trades = sum(len(each.trades) for each in found.values())
    prices = sum(len(each.prices) for each in found.values())
    shown = f"{trades:,} trades, {prices:,} best prices"
    checks.append(check("Direct computation", found, audit.match_directly(messages), shown))
    for workers in sorted({1, options.workers}):
        again = dataclasses.replace(exchange, name=f"replay-{workers}")
        seconds = replay(again, len(messages), workers)
        shown = f"{seconds:.2f} s, {count / seconds:,.0f} orders a second"
        checks.append(check(f"Replay on {workers}", again.results(), found, shown))
    print("\nAll agrees." if all(checks) else "\nFAILED")
    return all(checks)


def main() -> bool:
    parser = parser_for("examples.market.book", __doc__)
    parser.add_argument("--symbols", type=positive, default=100, help="(100)")
    parser.add_argument("--orders", type=positive, default=5000, help="for each symbol (5000)")
    parser.add_argument("--batch", type=positive, default=100, help="orders in a message (100)")
    parser.add_argument("--workers", type=positive, default=2, help="(2)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.batch > MOST_LINES:
        parser.error(f"--batch can be at most {MOST_LINES}")
    config = load_config(options.config)
    logging.getLogger("rbmq").setLevel(logging.ERROR)  # The broker would warn of every kill.
    with tempfile.TemporaryDirectory(prefix="rbmq-demo-") as folder:
        # The broker is the demo's own, whatever the file says of a real one.
        own: dict[str, object] = {"data_dir": folder, "logs": {}, "users": {}, "metrics": None}
        own |= {"anonymous": True, "resume_within": "1s"}
        with rbmq.Broker(own_address(config), config=config.replace(broker=own)) as broker:
            return run(Exchange(broker.address, config), options)


if __name__ == "__main__":
    exit_after(main)
