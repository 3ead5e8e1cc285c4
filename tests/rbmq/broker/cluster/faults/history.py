"""What the clients of one log saw, and the promises that it must keep."""

import itertools
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass, field

# `data` is the publisher's name and a number that counts its messages.
Entry = namedtuple("Entry", "shard offset time topic data")
# Of a consumer. `what` is "asked" or "confirmed" for a commit, or "resumed" for the first message
# that a new reader got.
Step = namedtuple("Step", "what shard offset")
# When a job was received, or when its answer was confirmed.
Moment = namedtuple("Moment", "shard offset when")


@dataclass
class History:
    # Each maps data to its topic.
    acknowledged: dict = field(default_factory=dict)
    unknown: dict = field(default_factory=dict)
    # By reader, the entries that it received. All start at offset 0.
    reads: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)
    jobs: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    # Errors that say more than that the outcome is unknown.
    errors: list = field(default_factory=list)
    # By broker, all that was read through it once the faults were over.
    final: dict = field(default_factory=dict)
    # By shard and broker, the copy's batches, each a tuple of entries.
    copies: dict = field(default_factory=dict)


def violations(history):
    """Returns a line for each broken promise."""
    assert history.final, "nothing was read at the end"
    log = next(iter(history.final.values()))
    checks = _errors, _messages, _readers, _consumer, _workers, _copies
    return [line for check in checks for line in check(history, log)]


def _errors(history, _log):
    for error in history.errors:
        yield f"error: {error}"


def _messages(history, _log):
    sent = history.unknown | history.acknowledged
    for broker, entries in history.final.items():
        counts = Counter(entry.data for entry in entries)
        for data in sorted(history.acknowledged.keys() - counts.keys()):
            yield f"lost: {data} was acknowledged, and is not read through {broker}"
        last = {}
        for entry in entries:
            publisher, number = entry.data.split()
            if sent.get(entry.data) != entry.topic:
                yield f"invented: nobody published {entry}, which is read through {broker}"
            elif counts[entry.data] > 1:
                yield f"repeated: {entry} is read {counts[entry.data]} times through {broker}"
            elif int(number) < last.get((publisher, entry.shard), -1):
                yield f"reordered: {entry} is read after a later message through {broker}"
            last[publisher, entry.shard] = int(number)


def _readers(history, log):
    values = {(entry.shard, entry.offset): entry for entry in log}
    for reader, entries in [*history.reads.items(), *history.final.items()]:
        due = Counter()
        for entry in entries:
            if entry.offset != due[entry.shard]:
                yield f"out of turn: {reader} read {entry} when offset {due[entry.shard]} was due"
            due[entry.shard] = entry.offset + 1
            if (value := values.get((entry.shard, entry.offset))) is None:
                yield f"uncommitted: {reader} read {entry}, which is not in the final log"
            elif value != entry:
                yield f"two values: {reader} read {entry}, and the final log has {value}"
    for broker, entries in history.final.items():
        if len(entries) < len(log):
            yield f"incomplete: {len(entries)} of {len(log)} messages are read through {broker}"


def _consumer(history, _log):
    """Its commits only go forward, and a commit that was not confirmed may or may not count."""
    least, most = Counter(), Counter()
    for what, shard, offset in history.steps:
        if what == "asked":
            most[shard] = max(most[shard], offset + 1)
        elif what == "confirmed":
            least[shard] = offset + 1
        elif offset < least[shard]:
            yield f"commit undone: shard {shard} resumed at {offset}, not at {least[shard]}"
        elif offset > most[shard]:
            yield f"consumer skipped: shard {shard} resumed at {offset}, not at {most[shard]}"


def _workers(history, log):
    confirmed = {}
    for shard, offset, when in sorted(history.answers, key=lambda answer: answer.when):
        confirmed.setdefault((shard, offset), when)
    for shard, offset, when in history.jobs:
        if when > confirmed.get((shard, offset), when):
            yield f"answer undone: job {offset} of shard {shard} came after its answer was stored"
    received = {(job.shard, job.offset) for job in history.jobs}
    for entry in log:
        if (entry.shard, entry.offset) not in received:
            yield f"job skipped: no worker received {entry}"


def _copies(history, log):
    shards = defaultdict(list)
    for entry in log:
        shards[entry.shard].append(entry)
    for shard in shards.keys() | history.copies.keys():
        copies = history.copies.get(shard, {})
        if not copies:
            yield f"no copy: shard {shard} is on no disk"
        for (one, its), (other, theirs) in itertools.pairwise(copies.items()):
            if its != theirs:
                a, b = next(
                    pair for pair in itertools.zip_longest(its, theirs) if pair[0] != pair[1]
                )
                yield f"copies differ: in shard {shard}, {one} has {a} where {other} has {b}"
        for broker, batches in copies.items():
            if [entry for batch in batches for entry in batch] != shards[shard]:
                yield f"copy is not the log: shard {shard} on {broker} differs from what is read"
