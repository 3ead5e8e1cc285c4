"""Inputs from which the fuzzer starts. Each target's C file gives the form of its input.

Usage: python3 -m tests.fuzz.seeds FOLDER
"""

import sys
from pathlib import Path
from struct import pack

BYE, DATA, SUBSCRIBE, SUBSCRIBED, UNSUBSCRIBE, END, CREDIT, ASK, LOSSY = range(2, 11)
SYNC, SYNCED, MESSAGE, HANDLED, DETACH, SKIPPED, FAULT, POLL, TAKEN, WANT = range(11, 21)

HEADERS = b"\1\1s\2\0hi" + b"\2\1b\0\0" + b"\3\1n" + pack("<q", 75) + b"\5\1t\1"


def padded(data):
    return data + bytes(-len(data) % 8)


def record(topic, payload=b"", headers=b"", kind=0, envelope=(1, 7)):
    prefix = pack("<IHBB", len(payload), len(headers), len(topic), kind)
    body = padded(topic + headers) + padded(payload)
    return prefix + (pack("<QQ", *envelope) if kind else b"") + body


def step(kind, first=0, rest=b"", peer=0):
    return bytes([kind | peer << 7, first]) + rest


def whole(kind, flags=0, bid=0, value=0, body=b"", peer=0):
    data = pack("<BBHIQ", kind, flags, len(body), bid, value) + body
    return step(0, len(data), data, peer)


def frame(kind, flags=0, bid=0, value=0, peer=0):
    return step(1, kind, pack("<BBH", flags, bid, value), peer)


def data(content, bid=0, peer=0):
    return step(2, bid, bytes([len(content)]) + content, peer)


def zeros(size, bid=0, peer=0):
    return step(3, bid, pack("<H", size), peer)


def consume(size, bid=0, peer=0):
    return step(4, bid, pack("<H", size), peer)


def act(action, amount=0, bid=0):
    return step(10, action | bid << 6, pack("<H", amount))


def frames():
    short_reads, block, unblock = step(6, 7), step(7, 1), step(7, 0)
    send_message, flush, take_message = step(9, 0), step(9, 2), step(9, 9)
    hello = b"RKTBUFS\n" + pack("<HHIII", 1, 1, 10_000, 65_536, 1 << 30)
    yield "greeting", [b"\0\0\2\5", hello, whole(SYNC, value=1), whole(BYE, 1, body=b"why")]
    yield "control", [
        *(b"\0\0\0", short_reads, whole(MESSAGE, 1, body=b"{}"), take_message, take_message),
        *(send_message, frame(HANDLED, 1, value=64), frame(DETACH)),
    ]  # fmt: skip
    yield "segments", [
        *(b"\0\0\0", frame(SUBSCRIBED), data(b"one"), frame(ASK, value=3), act(1), act(2, 3)),
        *(flush, whole(CREDIT, value=48), consume(48), frame(SYNCED, value=1)),
        *(frame(UNSUBSCRIBE), frame(END, 2, value=999), act(1)),
    ]  # fmt: skip
    yield "lossy", [
        *(b"\0\1\0", frame(LOSSY), zeros(200), zeros(200), frame(SUBSCRIBE, 0, 1, 3000)),
        *(frame(SUBSCRIBE, 2, 1, 6000), block, *[act(0, 3000, bid=1)] * 3, unblock),
        *(frame(SUBSCRIBE, 0, 2, 3000), *[zeros(2000, bid=2)] * 2, frame(ASK, 0, 2, 2000)),
    ]  # fmt: skip
    yield "streams", [
        *(b"\1\0\0", data(record(b"a")), act(3, 16), frame(SKIPPED, value=2), act(0, 5000)),
        *(whole(FAULT, body=b"full"), act(1, 99), consume(4096), consume(4096), frame(END, 4)),
    ]  # fmt: skip
    large = record(b"a.b", bytes(400))
    for variant, options in (0, 0), (1, 0), (2, 1), (32, 0), (0, 1):
        yield f"broker-{variant}-{options}", [
            *(bytes([2, variant, options]), data(record(b"a.b", b"hi", HEADERS) + record(b"b"))),
            *(data(record(b"b", kind=1)), data(record(b"b", kind=2), peer=1), consume(999, peer=1)),
            *(data(record(b"c", kind=1) + record(b"", kind=4)), frame(ASK, value=176)),
            *(data(large[:16]), zeros(240), zeros(160), *[consume(999, peer=1)] * 4),
        ]  # fmt: skip
    flood = [data(record(b"a.b", bytes(80)))] * 3
    huge = [data(record(b"a.b", bytes(17_000))[:16]), *[zeros(3400)] * 5]
    for variant in 0, 1, 2, 32:
        yield f"slow-{variant}", [bytes([2, variant, 0]), *flood, act(4), act(0)]
    for variant in 4, 5, 13:
        yield f"huge-{variant}", [bytes([2, variant, 0]), *huge, consume(999, peer=1)]
    overwrite = step(5, 0, pack("<H", 8) + record(b"c")[:8])
    yield "overwritten", [b"\2\0\1", data(record(b"a.b", b"hi")[:8]), overwrite, zeros(8)]


def records():
    def steps(kind, *items):
        return [pack("<BH", kind, len(item)) + item for item in items]

    patterns = steps(0, b"a.*.c", b"a.>", b"a.b.c", b"*", b"a.b.c", "é.€.😀".encode())
    topics = steps(2, b"a.b.c", b"a", "é.€.😀".encode(), b"a..b", b"x" * 255)
    yield "topics", [*patterns, *topics, *steps(1, b"\1", b"\2"), *topics]
    long_tokens = b"eight888.sixteen-sixteen1.more-than-sixteen"
    yield "tokens", [*steps(0, long_tokens), *steps(2, long_tokens)]
    yield "headers", steps(3, HEADERS, HEADERS[:5])
    yield "records", patterns + steps(4, record(b"a.b", b"hi", HEADERS) + record(b"c", kind=1))


def logs():
    def add(data):
        return pack("<BH", 2, len(data)) + data

    def start(offset, marks=0):
        header = b"RBMQLOG\n" + pack("<IIQQQII", 1, 0, 3, offset, 0, marks, 0)
        return pack("<BQ", 0, offset) + add(header + pack("<4Q", 1, 16, 0, 0) * marks)

    def batch(*records, time=1, synced=48, flags=0, large=False):
        zeros = 330_000 * large
        body = b"".join(records) + (pack("<IHBB", zeros, 0, 0, 0) if large else b"")
        sizes = len(body) + zeros, len(records) + large
        header = pack("<4I3Q2I4Q", 0, 0, *sizes, 0, time, synced, flags, 0, 1, 16, 0, 0)
        return add(header + body) + pack("<BH", 3, 0xABCD) * large + add(b"BATCHEND")

    def index(offset, *entry):
        return pack("<BQ", 1, offset) + add(pack("<3Q", *entry))

    def read(offset, time=0):
        return pack("<QB", offset % 2**64, time)

    repair, flip, blank, cut = (pack("<BH", *step) for step in [(4, 1), (5, 1100), (6, 1), (7, 9)])
    one, wide = record(b"a.b", b"hi"), record(b"a", b"x" * 1000)
    two = [batch(one), batch(one, one, time=2, synced=160)]
    yield "whole", [read(1), start(0, marks=1), *two, repair]
    yield "torn", [read(0), start(0), *two, repair, cut]
    yield "damaged", [read(0), start(0), *two, repair, flip]
    yield "blank", [read(0), start(0), batch(wide), batch(one), repair, blank]
    yield "commit", [read(-1), start(5), batch(one, flags=1), batch(), batch(one, flags=1), repair]
    yield "far", [read(2**63), start(2**63 - 1), *two, repair]
    older = [start(0), *two, repair, index(0, 1, 2, 160)]
    yield "index", [read(2), *older, start(3), batch(one, time=3), repair]
    yield "time", [read(-1, time=2), *older, start(3), repair]
    yield "large", [read(2), start(0), batch(large=True), *two, repair]


def answers():
    hold, ack, retry, reject = range(4)

    def receive(count, appetite=8, worker=0):
        return step(1, count | appetite << 3, peer=worker)

    def answer(job, verdict, attempt=1):
        return step(2, job + 1, bytes([verdict | attempt - 1 << 2]))

    raw = pack("<IQIIHHI", 0, 1008, 1, 0, 2, 3, 1 + reject) + b"why"
    start = [step(6, 1), step(6, 1, peer=1), receive(0), receive(0, worker=1), receive(3)]
    save, reconnect, die = step(5), step(7), step(8, 1)
    for variant in 4, 5:
        start_as = [bytes([variant]), *start]
        yield f"verdicts-{variant}", [*start_as, *map(answer, range(3), [ack, retry, reject]), save]
        yield f"raw-{variant}", [*start_as, step(0, 2, bytes([len(raw)]) + raw), save]
        yield f"deaths-{variant}", [*start_as, *[die, step(6), receive(0), receive(2)] * 3]
        yield f"reconnect-{variant}", [*start_as, reconnect, answer(0, hold), step(6)]
    yield "restart", [b"\7", step(4), answer(4, hold, 2), answer(0, ack), *start, step(4, 1)]


def want(value, appetite=0, bid=0, peer=0):
    return whole(WANT, 2, bid, value, pack("<II", appetite, 0), peer)


def follower():
    def batch(*records, offset=0, time=1, synced=0, flags=0, more=0, repair=7):
        body = b"".join(records)
        sizes = len(body) + more, len(records) + more // 8
        header = pack("<4I3Q2I4Q", 0, 0, *sizes, offset, time, synced, flags, 0, 1, 16, 0, 0)
        return data(header + body + b"BATCHEND" * (not more and flags != 2), bid=repair)

    one, stall, go = record(b"a.b", b"hi"), act(0, 1), act(0)
    news = batch(offset=2, time=5, synced=2, flags=2, repair=1)
    yield "batches", [b"\0\0\0", batch(one), batch(one, one, time=2), news, act(1), frame(END, 3)]
    yield "commit", [b"\0\0\0", batch(one, flags=1), news, batch(one, flags=1), batch(), news]
    yield "older", [b"\0\0\1", stall, batch(one, time=9), batch(one, offset=1, repair=3), go, news]
    yield "files", [b"\0\1\0", *[batch(one, one)] * 4, news, act(1)]
    yield "long", [b"\0\0\0", batch(one, more=1600), zeros(800), zeros(808), batch(one, repair=5)]


def leader():
    def run(*records, key=1, position=0, more=0):
        body = b"".join(records)
        return data(pack("<3Q", key, position, len(body) + more) + body)

    one, credit = record(b"a.b", b"hi", HEADERS), consume(999, peer=1)
    runs = [run(one), run(one, one), run(record(b"b", kind=1), key=2)]
    for variant in 0, 3, 4:
        yield f"runs-{variant}", [
            *(bytes([1, variant, 0]), *runs, *[credit] * 3, want(2, peer=1), act(3, 1), credit),
            *(want(3, peer=1), act(2, 0), act(4, 1), act(5), *runs, act(1), want(99, peer=1)),
        ]  # fmt: skip
    files = [run(record(b"a", bytes(200)), key=key) for key in range(8)]
    yield "retention", [b"\1\1\0", *files, want(8, peer=1), act(1), act(3, 0)]
    size = 65 * 65_000
    large = [run(pack("<IHBB", size, 0, 0, 0), more=size), *[zeros(65_000)] * 65]
    yield "large", [b"\1\4\0", *large, act(1), credit, want(1, peer=1)]


def trunks():
    replies, parcels, courier = 14, 15, 16

    def for_group(group, payload=b""):
        return record(b"", payload, kind=13, envelope=(group, bool(group)))

    def handed(group, cohort):
        return record(b"", pack("<QQ", 0, 0), kind=14, envelope=(group, cohort))

    def publish(*records):
        return data(b"".join(records), peer=1)

    job, hungry, timers = record(b"g.a", b"hi"), want(0, 4, bid=1, peer=1), [step(8, 1), step(8, 2)]
    reply = data(record(b"b", kind=2, envelope=(9, 1)), bid=1, peer=1)
    credit = [consume(999, bid) for bid in (0, 1, replies, parcels, courier)]
    for variant in 0, 3, 12:
        start = bytes([2, variant, 0])
        yield f"arrivals-{variant}", [
            *(start, data(record(b"a.b", b"hi", HEADERS) + for_group(1) + job), hungry),
            *(data(for_group(9) + job + for_group(0) + record(b"z", kind=1)), frame(POLL, value=8)),
            *(data(record(b"a.b", kind=2), replies), data(handed(1, 1) + job, parcels), *timers),
            *(data(handed(1, 8) + job, parcels), consume(999, peer=1), act(0), data(job), act(5)),
        ]  # fmt: skip
        yield f"departures-{variant}", [
            *(start, publish(record(b"p", kind=1)), want(32), publish(record(b"p"), job, job)),
            *(frame(POLL, value=64, peer=1), frame(TAKEN, value=40), want(2, 3, parcels), *credit),
            *(publish(record(b"l", kind=1), job), reply),
            *(*timers, act(0), *credit, act(4), act(8), publish(job), act(1), act(2), act(3)),
        ]  # fmt: skip
    yield "handing", [b"\2\0\0", act(4), publish(job, job), act(4), want(2, 3, parcels), *credit]
    logged = [publish(record(b"l", bytes(200))), publish(record(b"l", kind=1)), want(248)] * 3
    yield "courier", [b"\2\1\0", *logged, publish(record(b"l")), act(9), *credit * 3]
    for key in 0, 1:
        yield f"publishers-{key}", [
            *(b"\2\0\0", publish(record(b"a.b")), act(10, key), data(record(b"a.b"), 2, peer=1)),
            *(act(11), data(job, 2, peer=1), hungry, act(11), *credit),
        ]  # fmt: skip
    large = record(b"l", bytes(17_000))[:16]
    yield "large", [b"\2\3\0", publish(large), *[zeros(3400, peer=1)] * 5, *credit, act(9), act(0)]


def relay():
    for variant in 0, 1:
        yield f"both-ways-{variant}", [
            *(bytes([3, variant, 0]), data(record(b"a")), frame(ASK, value=16), want(1, 2, peer=1)),
            *(consume(16, peer=1), frame(END, 3) if variant else frame(UNSUBSCRIBE, peer=1)),
        ]  # fmt: skip


def cluster():
    for scene in follower, leader, trunks, relay:
        for name, parts in scene():
            yield f"{scene.__name__}-{name}", parts


def nats():
    inbox = b"_INBOX.0123456789abcdef"
    start = b'CONNECT {"verbose":false}\r\nSUB a.* 1\r\nSUB > g 2\r\nsub\t%s 3\r\n' % inbox
    headers = b"NATS/1.0 404 None\r\nA: 1\r\nA:2\r\n\r\n"
    requester = b"_RBMQ." + pack("<QQ", 1, 2).hex().encode() + b"612e62"
    talks = {
        "plain": b"PUB a.b 2\r\nhi\r\nPUB a.b 0\r\n\r\nPING\r\nPONG\r\n+OK\r\nINFO {}\r\n",
        "headers": b"HPUB a.b r %d %d\r\n%sx\r\n" % (len(headers), len(headers) + 1, headers),
        "ending": b"UNSUB 1 2\r\n" + b"PUB a.b 1\r\nx\r\n" * 3 + b"UNSUB 2\r\n-ERR 'bye'\r\n",
        "requests": b"UNSUB 2\r\nPUB b %s 0\r\n\r\nPUB %s 1\r\n!\r\n" % (inbox, inbox),
        "requester": b"PUB %s 0\r\n\r\nPUB a.b %s 0\r\n\r\n" % (requester, requester),
        "refused": b"PUB a..b 1\r\nx\r\nHPUB a.b 3 3\r\nbad\r\nPUB a.b 1\r\ntoo long\r\n",
        "jetstream": b"PUB $JS.API.INFO r 2\r\n{}\r\nPUB $JS.ACK.s.c.1.1.1.1.0 4\r\n+ACK\r\n",
        "large": b"PUB a.%s 3800\r\n%s\r\n" % (b"b" * 250, bytes(3800)) + b"PUB a.b 20001\r\n",
    }
    for name, talk in talks.items():
        for terms in 0, 1 + 2 + 16 + 32 + 64:
            yield f"{name}-{terms}", [bytes([terms, 7]), start, talk]


TARGETS = {target.__name__: target for target in (frames, records, logs, answers, cluster, nats)}


def write(target, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, parts in TARGETS[target]():
        (folder / name).write_bytes(b"".join(parts))


if __name__ == "__main__":
    for target in TARGETS:
        write(target, Path(sys.argv[1], target))
