"""One seeded run of faults, as a program. It prints what it does, and fails if a promise is broken.

The seed settles the faults. It cannot settle the moments at which they strike.
"""

import argparse
import contextlib
import logging
import os
import random
import sys
import time
import traceback
from pathlib import Path

from tests.rbmq.broker.cluster.faults.faults import (
    DESTRUCTIVE,
    KINDS,
    MEMBERSHIP,
    OTHERS,
    PARTITIONS,
    Faults,
)
from tests.rbmq.broker.cluster.faults.network import Bridge, Loopback
from tests.rbmq.broker.cluster.faults.site import LEASE, Site

# A run deals from this, so every run has each kind, and the common ones more often.
DECK = [*KINDS, "kill", "kill", "pause", "power_failure", "isolation"]
# A round has one of these at most, and it comes first.
EXCLUSIVE = DESTRUCTIVE + MEMBERSHIP


def plan(dice, count):
    """Returns rounds, each a list of the faults that overlap."""
    cards = [kind for _ in range(0, count, len(DECK)) for kind in dice.sample(DECK, len(DECK))]
    cards, rounds = cards[:count], []
    while cards:
        kinds = [cards.pop(0)]
        for _ in range(dice.choice([0, 0, 1, 1, 2])):
            if kind := next(
                (c for c in cards if c in OTHERS + PARTITIONS and c not in kinds), None
            ):
                cards.remove(kind)
                kinds.append(kind)
        rounds.append(kinds)
    return rounds


def say(text, end="\n"):
    print(text, end=end, flush=True)


def note(text, end="\n"):
    now = time.time()
    say(f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03} {text}", end)


def play(site, dice, kinds):
    if kinds[0] in EXCLUSIVE:
        site.await_health()
    faults, begun = Faults(site, dice, lambda detail: say(f" {detail}", end="")), []
    for kind in kinds:
        note(f"fault {kind}:", end="")
        begun.append(stack := contextlib.ExitStack())
        stack.enter_context(getattr(faults, kind)())
        say("")
        time.sleep(dice.choice([0, dice.uniform(0, 0.3), dice.uniform(0, LEASE)]))
    # A partition that is shorter than the timeouts would be little more than a delay.
    is_cut = not set(kinds).isdisjoint([*PARTITIONS, "etcd_down"])
    time.sleep(dice.uniform(0.5, 1.6) * LEASE if is_cut or dice.random() < 0.3 else 0)
    for stack in dice.sample(begun, len(begun)):
        stack.close()
    site.revive()
    note("the faults are over")
    for step in faults.aftermath:
        step()
    if kinds[0] in EXCLUSIVE:
        site.await_health()
    # Otherwise the next round strikes while the cluster recovers.
    elif dice.random() < 0.7:
        site.await_service()
        site.look()


def report(site, folder):
    with contextlib.suppress(Exception):
        say(f"\nlast status: {site.status}")
        say(f"brokers: {[(b.name, b.address, site.ids.get(b)) for b in site.brokers]}")
    for path in [*sorted(folder.glob("broker*/output.txt")), folder / "clients.txt"]:
        say(f"\n--- the end of {path}")
        say("\n".join(path.read_text(errors="replace").splitlines()[-25:]))


def run(site, dice, rounds):
    site.start()
    for kinds in rounds:
        play(site, dice, kinds)
    problems = site.finish()
    assert not problems, "\n".join(["promises are broken:", *problems])
    for clients in site.clients:
        history = clients.history
        assert all([history.acknowledged, history.answers, history.steps]), "a client did nothing"
        note(
            f"{clients.log}: {len(history.acknowledged)} acknowledged, "
            f"{len(history.unknown)} unknown, {sum(map(len, history.reads.values()))} read, "
            f"{len(history.answers)} answers, {len(history.steps)} steps of the consumer"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("--count", type=int, default=len(DECK))
    parser.add_argument("--rounds", nargs="+", help="in place of a plan, as in: kill pause+kill")
    parser.add_argument("--loopback", help="an address to use in place of namespaces")
    options = parser.parse_args()
    logging.basicConfig(
        filename=options.folder / "clients.txt", format="%(asctime)s %(message)s", level="INFO"
    )
    dice = random.Random(options.seed)
    rounds = [each.split("+") for each in options.rounds or []] or plan(dice, options.count)
    note(f"seed {options.seed}: {' '.join(map('+'.join, rounds))}")
    network = Loopback(options.loopback) if options.loopback else Bridge()
    with Site(options.folder, network, options.seed) as site:
        try:
            run(site, dice, rounds)
        except Exception:
            say(f"\n{traceback.format_exc()}")
            report(site, options.folder)
            return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # After a failure, clients may be waiting for brokers that are gone.
