"""The same conversations, cut at random bytes, get the same answers from nats-server and from us.

Both streams of answers are compared as they are, apart from what `comparable` and `DIFFERENCES`
say. docs/nats.md lists the same differences.
"""

import contextlib
import itertools
import json
import random
import time

import pytest

from tests.support.nats import OK, PING, PONG, Err, Msg, NatsServer, Talker, header_text, pub
from tests.support.waiting import many

pytestmark = [pytest.mark.tcp_only, pytest.mark.slow]

MAX_PAYLOAD = 1 << 20
SUBJECTS = ["a", "b", "a.b", "a.c", "a.b.c", "Ünï.x", "a*.>b", "reply.1"]
PATTERNS = [*SUBJECTS, "*", ">", "a.*", "a.>", "*.b", "*.*.c"]
HEADERS = [
    header_text("K: v"),
    header_text("K:v", "K:  w "),
    header_text("Nats-Msg-Id: 1", "long: " + "x" * 3000),
    header_text(status="404 No Messages"),
]
# For each: what nats-server says before it hangs up, and what we do, if that differs.
ENDINGS = {
    b"NONSENSE\r\n": None,
    b"PUB a 2\r\nabc\r\n": None,
    b"PUB a 2\r\nab\n\n": None,
    b"PUB a %d\r\n" % (MAX_PAYLOAD + 1): None,
    b"SUB " + b"a" * 5000 + b" 1\r\n": None,
    b"PUB a\r\n": "Parser Error",
    b"PUB a x\r\n": "Parser Error",
    b"SUB a\r\n": "Parser Error",
    b"UNSUB 1 2 3\r\n": "Parser Error",
    b"CONNECT {\r\n": "Parser Error",
}


@pytest.fixture
def servers(start, own, listen, tmp_path):
    theirs = own(NatsServer(tmp_path / "theirs", listen.rpartition(":")[0]))
    return theirs.nats_address, start({"max_message_size": MAX_PAYLOAD}).nats_address


class Script:
    """Makes up what one client says."""

    def __init__(self, chance, index):
        self._chance, self._groups = chance, (f"g{index}.{n}" for n in itertools.count())
        self._sids = itertools.count(1)
        self._live = []
        self._has_headers = chance.random() < 0.7
        flags = {key: chance.random() < 0.5 for key in ("verbose", "pedantic", "echo")}
        # With several subscriptions to the reply subject, nats-server tells only one of them.
        options = flags | {"headers": self._has_headers, "protocol": chance.randrange(2)}
        self.start = self._line("CONNECT", json.dumps(options))

    def _line(self, verb, *words):
        chance = self._chance
        verb = chance.choice([verb, verb, verb.lower(), verb.title()])
        gaps = (chance.choice([" ", " ", "\t", "  "]) + str(word) for word in words)
        return (verb + "".join(gaps) + "\r\n").encode()

    def _message(self):
        chance = self._chance
        payload = chance.randbytes(chance.choice([0, 1, 7, 8, 100, 100, 5000, 70_000]))
        payload = chance.choice([payload, payload, b"\r\nPUB a 1\r\n"])
        headers = chance.choice(HEADERS) if self._has_headers and chance.random() < 0.4 else b""
        words = [chance.choice(SUBJECTS), *["reply.1"] * (chance.random() < 0.3)]
        sizes = [len(headers)] * bool(headers) + [len(headers) + len(payload)]
        return (
            self._line("HPUB" if headers else "PUB", *words, *sizes) + headers + payload + b"\r\n"
        )

    def next(self):
        chance = self._chance
        match chance.choices(["pub", "sub", "member", "unsub", "odd"], [10, 3, 1, 2, 1])[0]:
            case "pub":
                return self._message()
            case "sub" | "member" as kind:
                self._live.append(sid := next(self._sids))
                group = [next(self._groups)] * (kind == "member")
                return self._line("SUB", chance.choice(PATTERNS), *group, sid)
            case "unsub":
                sid = chance.choice([*self._live, "unknown"])
                return self._line("UNSUB", sid, *chance.choice([[], [1], [3], [0]]))
        return chance.choice([self._line("PONG"), self._line("SUB", "a..b", "bad")])


def comparable(heard):
    """Neither server promises in which order one message reaches several subscriptions."""
    words = [each for each in heard if not isinstance(each, Msg)]
    return words, sorted((each for each in heard if isinstance(each, Msg)), key=lambda m: m.sid)


def send_in_pieces(talker, text, chance):
    cuts = sorted(chance.randrange(len(text)) for _ in range(chance.choice([0, 1, 3, 10])))
    for start, end in itertools.pairwise([0, *cuts, len(text)]):
        talker.send(text[start:end])
        time.sleep(0.0002)


def converse(address, seed):
    chance, transcript = random.Random(seed), []
    scripts = [Script(chance, index) for index in range(3)]
    with contextlib.ExitStack() as stack:
        talkers = [stack.enter_context(contextlib.closing(Talker(address))) for _ in scripts]
        for talker, script in zip(talkers, scripts, strict=True):
            send_in_pieces(talker, script.start, chance)
            transcript.append(talker.sync())
        for _ in range(12):
            speaker = chance.randrange(3)
            text = b"".join(scripts[speaker].next() for _ in range(chance.randint(1, 8)))
            send_in_pieces(talkers[speaker], text, chance)
            for talker in talkers[speaker:] + talkers[:speaker]:
                transcript.append(comparable(talker.sync()))
    return transcript


def test_conversations(servers):
    messages = 0
    for seed in range(many(300)):
        theirs, ours = (converse(address, seed) for address in servers)
        assert ours == theirs, f"seed {seed}"
        messages += sum(len(turn[1]) for turn in ours[3:])
    assert messages > many(3000)


@pytest.mark.parametrize(("ending", "ours_adds"), ENDINGS.items(), ids=lambda each: str(each)[:20])
def test_endings(servers, ending, ours_adds):
    def end(address):
        with contextlib.closing(Talker(address)) as talker:
            assert talker.sync("CONNECT {}") == [OK]
            with contextlib.suppress(OSError):
                send_in_pieces(talker, ending, random.Random(ending))
            return talker.until(None)

    theirs, ours = map(end, servers)
    assert ours == theirs + [Err(ours_adds)] * bool(ours_adds)


def test_no_responders(servers):
    def ask(address):
        with contextlib.closing(Talker(address)) as talker:
            talker.send('CONNECT {"headers": true, "no_responders": true}', "SUB inbox.* 1")
            talker.send(pub("a", b"?", "inbox.1"), pub("a", b"?", "unheard"), "SUB a g 2")
            return talker.send(pub("a", b"?", "inbox.2"), PING).until(PONG)

    assert ask(servers[0]) == ask(servers[1])


def use_jetstream(address):
    """The parts of the answers that programs go by."""
    with contextlib.closing(Talker(address)) as talker:
        talker.sync('CONNECT {"headers": true, "verbose": false}', "SUB inbox 1")

        def ask(subject, body=b"", *keys):
            answer = talker.ask(f"$JS.API.{subject}", body)
            error = answer.get("error", {})
            return answer["type"], error.get("code"), error.get("err_code"), *map(answer.get, keys)

        def pull(count, **terms):
            talker.send(pub("$JS.API.CONSUMER.MSG.NEXT.S.C", json.dumps(terms).encode(), "inbox"))
            jobs.extend(heard := [talker.read() for _ in range(count)])
            # The eighth token of the reply subject is a time.
            return [
                (m.subject, m.payload, m.headers, *without(m.reply.split("."), 7)) for m in heard
            ]

        def answer(job, word):
            return talker.send(pub(job.reply, word, "inbox")).read()

        jobs, stream = [], {"name": "S", "subjects": ["s.*"]}
        consumer = {"stream_name": "S", "config": {"durable_name": "C", "ack_policy": "explicit"}}
        counts = "num_pending", "num_ack_pending", "num_redelivered"
        yield ask("STREAM.INFO.S")
        yield ask("STREAM.CREATE.S", stream)
        yield ask("STREAM.CREATE.S", stream | {"subjects": ["other"]})
        yield ask("STREAM.CREATE.T", stream)
        yield ask("STREAM.CREATE.T", stream | {"name": "T"})
        yield ask("STREAM.CREATE.T", b"{")
        yield ask("STREAM.NAMES", {"subject": "s.x"}, "streams", "total")
        yield ask("STREAM.NAMES", {"subject": "t"}, "streams", "total")
        for id in "abac":
            yield talker.ask("s.x", id.encode(), header_text(f"Nats-Msg-Id: {id}"))
        yield talker.ask("s.x", b"", header_text("Nats-Expected-Stream: T"))
        yield ask("CONSUMER.INFO.S.C")
        yield ask("CONSUMER.DURABLE.CREATE.S.C", consumer, "name", *counts)
        yield pull(2, batch=2)
        yield ask("CONSUMER.INFO.S.C", b"", *counts)
        yield answer(jobs[0], b"+ACK")
        yield answer(jobs[1], b"-NAK")
        yield pull(3, batch=5, no_wait=True)
        yield ask("CONSUMER.INFO.S.C", b"", *counts)
        yield pull(1, no_wait=True)
        yield pull(1, batch=-3, no_wait=True)
        yield pull(1, batch=3, expires=50_000_000)
        yield ask("CONSUMER.NAMES.S", b"", "consumers")
        yield ask("CONSUMER.DELETE.S.C", b"", "success")
        yield ask("CONSUMER.DELETE.S.C")
        yield ask("STREAM.DELETE.S", b"", "success")
        yield ask("STREAM.DELETE.S")


def without(items, index):
    return items[:index] + items[index + 1 :]


def test_jetstream(servers):
    theirs, ours = (list(use_jetstream(address)) for address in servers)
    assert ours == theirs
