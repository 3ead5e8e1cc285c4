"""Replay a synthetic exchange feed through a gateway, subscribers and Spark, and check it all."""

import logging
import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_int64
from pathlib import Path

import rbmq
import spark_connector
from examples.launch import exit_after, load_config, own_address, parser_for, positive
from examples.local_spark import start_spark, wait_for_streams
from examples.market import bars, expected, network, synthetic
from examples.market.gateway import Counts
from examples.market.processes import run_gateway, run_subscriber, started
from examples.market.report import check

# Each pattern, and the same choice by service and symbol.
SUBSCRIPTIONS: dict[str, Callable[[int, int], bool]] = {
    "xdp.>": lambda service, symbol: True,
    "xdp.102.*": lambda service, symbol: service == 102,
    "xdp.*.1": lambda service, symbol: symbol == 1,
    "xdp.104.17": lambda service, symbol: (service, symbol) == (104, 17),
}
_SECONDS_WITHOUT_PROGRESS = 60


def check_bars(received: list[bars.Bar], wanted: list[bars.Bar]) -> bool:
    agrees = check("Bars", Counter(received), Counter(wanted), f"{len(received):,}")
    for label, these, others in (("extra", received, wanted), ("missing", wanted, received)):
        for bar in list(Counter(these) - Counter(others))[:5]:
            print(f"  {label}: {bar}")
    return agrees


def watching(read: c_int64) -> Callable[[], int]:
    """The gateway's count of datagrams, which has to keep rising."""
    last, since = -1, 0.0

    def count() -> int:
        nonlocal last, since
        if read.value != last:
            last, since = read.value, time.monotonic()
        elif time.monotonic() > since + _SECONDS_WITHOUT_PROGRESS:
            raise ChildProcessError("the gateway has stopped reading")
        return last

    return count


def feed(passages: Sequence[network.Passage], address: str, config: rbmq.Config) -> bool:
    """Replays the session, and checks the live subscribers."""
    with ExitStack() as stack:
        subscribers = {
            pattern: stack.enter_context(started(run_subscriber, address, config, pattern))
            for pattern in SUBSCRIPTIONS
        }
        for answer in subscribers.values():
            answer()
        read = multiprocessing.RawValue(c_int64)
        datagrams = sum(1 for _ in network.in_turn(passages))
        gateway = stack.enter_context(started(run_gateway, address, config, datagrams, read))
        print(f"Replaying, for about {len(passages) / synthetic.REPLAY_RATE:.0f} s...", flush=True)
        seconds = network.replay(passages, gateway(), watching(read))
        counts: Counts = gateway()
        print(
            f"In {seconds:.1f} s the gateway took {counts.datagrams:,} datagrams: "
            f"{counts.duplicates:,} duplicates, {counts.malformed:,} malformed.\n"
            f"It published {counts.messages:,} messages, and {counts.gaps:,} gaps.\n"
        )
        checks, lost = [], expected.lost(passages)
        for pattern, answer in subscribers.items():
            (count, volume), told = answer()
            wanted = expected.totals(passages, SUBSCRIPTIONS[pattern]), lost
            shown = f"{count:,} messages, volume {volume:,}, {len(told)} lost packets"
            checks.append(check(f"Subscriber {pattern}", ((count, volume), told), wanted, shown))
        return all(checks)


def run(config_path: str | None, seconds: int, seed: int) -> bool:
    config = load_config(config_path)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rbmq-demo-")))
        # The broker is the demo's own, whatever the file says of a real one.
        own: dict[str, object]
        own = {"data_dir": folder / "data", "logs": bars.LOGS, "users": {}, "metrics": None}
        own["anonymous"] = True  # RDMA has no loopback.
        broker = stack.enter_context(
            rbmq.Broker(own_address(config), config=config.replace(broker=own))
        )
        rbmq.Admin(broker.address, config=config).close()  # A wrong certificate shows here.
        print(f"Generating {seconds} s of trading, and starting Spark...", flush=True)
        passages = list(network.transmit(synthetic.session(seconds, seed), seed))

        spark = stack.enter_context(start_spark("bars"))
        spark.conf.set("spark.sql.shuffle.partitions", spark.sparkContext.defaultParallelism)
        spark_connector.register(spark)
        stack.callback(wait_for_streams, spark)
        stack.callback(broker.close)
        options = {"address": broker.address} | ({"config": config_path} if config_path else {})
        query = bars.query(spark, folder / "checkpoint", **options).start()
        query.processAllAvailable()

        live = feed(passages, broker.address, config)
        query.processAllAvailable()
        # Spark ends its Python processes with a signal, which the broker would warn of.
        logging.getLogger("rbmq").setLevel(logging.ERROR)
        query.stop()
        agrees = (
            check_bars(bars.read_bars(broker.address, config), expected.bars(passages)) and live
        )
    print("\nAll equals a direct computation." if agrees else "\nFAILED")
    return agrees


def main() -> bool:
    parser = parser_for("examples.market", __doc__)
    parser.add_argument("--seconds", type=positive, default=180, help="of trading (180)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    return run(options.config, options.seconds, options.seed)


if __name__ == "__main__":
    exit_after(main)
