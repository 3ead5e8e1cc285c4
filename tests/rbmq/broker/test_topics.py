"""Topics, patterns and routing."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rbmq
from tests.support.brokers import expect_numbered, publish_numbered, receive_until
from tests.support.waiting import WAIT, background

# No pattern of these tests but ">" matches it.
END = "end.of.the.test.run.now"


def matches(pattern, topic):
    wanted, tokens = pattern.split("."), topic.split(".")
    if wanted[-1] == ">":
        wanted[-1:] = ["*"] * max(1, len(tokens) - len(wanted) + 1)
    return len(wanted) == len(tokens) and all(
        want in ("*", token) for want, token in zip(wanted, tokens, strict=True)
    )


def routed(pub, subscribers, topics):
    """For each subscriber, which of the topics reach it. Each must subscribe to END."""
    for topic in [*topics, END]:
        pub.publish(topic, b"")
    return [[message.topic for message in receive_until(sub, END)] for sub in subscribers]


@pytest.mark.parametrize(
    ("pattern", "hits", "misses"),
    [
        ("a.b", ["a.b"], ["a", "a.b.c", "a.bb", "a.B", "ab", "b.a"]),
        ("*", ["a", "long-token"], ["a.b"]),
        ("a.*", ["a.b", "a.a"], ["a", "a.b.c", "b.b"]),
        ("*.b.*", ["a.b.c", "b.b.b"], ["a.b", "b.c", "a.b.c.d"]),
        ("a.>", ["a.b", "a.b.c.d"], ["a", "aa.b", "b.a"]),
        ("*.b.>", ["a.b.c", "a.b.c.d"], ["a.b", "a.c.b"]),
        (">", ["a", "a.b.c"], []),
        ("Zürich.✈.*", ["Zürich.✈.東京"], ["Zurich.✈.東京"]),
    ],
)
def test_a_pattern_matches_by_token(mq, pattern, hits, misses):
    sub = mq.subscriber(pattern, END)
    assert routed(mq.publisher(), [sub], misses + hits) == [hits]
    assert [topic for topic in misses + hits if matches(pattern, topic)] == hits


TOKENS = ["a", "b", "ab", "é"]
TOPICS = st.lists(st.sampled_from(TOKENS), min_size=1, max_size=4).map(".".join)
PATTERNS = st.builds(
    lambda tokens, last: ".".join([*tokens, last]),
    st.lists(st.sampled_from([*TOKENS, "*", "*"]), max_size=3),
    st.sampled_from([*TOKENS, "*", ">"]),
)


def test_routing_follows_the_model_while_subscriptions_change(mq):
    pub = mq.publisher()
    held = {mq.subscriber(END): set() for _ in range(3)}

    @given(st.tuples(*[st.sets(PATTERNS, max_size=4)] * len(held)), st.lists(TOPICS, min_size=10))
    def check(wanted, topics):
        for sub, patterns in zip(held, wanted, strict=True):
            for pattern in sorted(held[sub] - patterns):
                sub.unsubscribe(pattern)
            for pattern in sorted(patterns - held[sub]):
                sub.subscribe(pattern)
            held[sub] = patterns
        assert routed(pub, held, topics) == [
            [topic for topic in topics if any(matches(pattern, topic) for pattern in patterns)]
            for patterns in wanted
        ]

    check()


def test_a_message_that_matches_several_patterns_arrives_once(mq):
    sub = mq.subscriber("a.b", "a.*", "*.b", "a.>", "a.b", END)
    assert routed(mq.publisher(), [sub], ["a.b"]) == [["a.b"]]


def test_subscriptions_change_while_a_topic_is_in_use(mq):
    pub, sub = mq.publisher(), mq.subscriber()
    sub.subscribe(END)
    assert routed(pub, [sub], ["a.b"]) == [[]]
    sub.subscribe("a.*")
    sub.subscribe("a.b")
    assert routed(pub, [sub], ["a.b", "a.c"]) == [["a.b", "a.c"]]
    sub.unsubscribe("a.*")
    assert routed(pub, [sub], ["a.b", "a.c"]) == [["a.b"]]
    sub.unsubscribe("a.b")
    assert routed(pub, [sub], ["a.b", "a.c"]) == [[]]


def test_the_first_message_after_subscribing_arrives_and_no_earlier_one(mq):
    pub = mq.publisher()
    for number in range(50):
        pub.publish("t", b"too early")
        pub.flush(timeout=WAIT)
        with mq.subscriber("t") as sub:
            publish_numbered(pub, [number])
            expect_numbered(sub, [number])


def test_more_topics_than_any_cache_holds_keep_their_names(mq):
    pub, sub = mq.publisher(), mq.subscriber("even.*", END)
    topics = [f"{('even', 'odd')[number % 2]}.{number}" for number in range(40_000)]
    topics += random.Random(1).sample(topics, 2000)
    publishing = background(lambda: [pub.publish(topic, topic) for topic in [*topics, END]])
    received = [(message.topic, message.data.decode()) for message in receive_until(sub, END)]
    publishing.result(WAIT)
    assert received == [(topic, topic) for topic in topics if topic.startswith("even")]


@pytest.mark.parametrize("topic", ["x" * 255, "é" * 127 + "x", ".".join("x" * 128)], ids=len)
def test_a_topic_may_have_255_bytes(mq, topic):
    assert routed(mq.publisher(), [mq.subscriber(topic, END)], [topic]) == [[topic]]


BAD_EVERYWHERE = ["", ".", "a.", ".a", "a..b", "x" * 256, "é" * 128, "\ud800", ">.a", "a.>.b"]


@pytest.mark.parametrize("topic", [*BAD_EVERYWHERE, "*", "a.*", "a.>"], ids=lambda t: ascii(t[:9]))
def test_a_bad_topic_is_refused_every_time_and_harms_nothing(mq, topic):
    pub, sub = mq.publisher(), mq.subscriber(">")
    for call, *args in [
        (pub.publish, topic, b""),
        (pub.publish, topic, b""),
        (pub.publish_many, topic, [b""]),
        (pub.create_topic, topic),
    ]:
        with pytest.raises(rbmq.InvalidTopic):
            call(*args)
    assert routed(pub, [sub], ["good"]) == [["good"]]


@pytest.mark.parametrize("pattern", BAD_EVERYWHERE, ids=lambda pattern: ascii(pattern[:9]))
def test_a_bad_pattern_is_refused_and_harms_nothing(mq, pattern):
    with pytest.raises(rbmq.InvalidTopic):
        mq.subscriber("good", pattern)
    sub = mq.subscriber("good", END)
    with pytest.raises(rbmq.InvalidTopic):
        sub.subscribe(pattern)
    assert routed(mq.publisher(), [sub], ["good"]) == [["good"]]


def test_the_error_shows_the_bad_topic(mq):
    with pytest.raises(rbmq.InvalidTopic, match=r"flights\.\.JFK.*empty|empty.*flights\.\.JFK"):
        mq.publisher().publish("flights..JFK", b"")


@pytest.mark.parametrize("wrong", [None, 5, b"t", ["t"]], ids=repr)
def test_topics_and_patterns_are_strings(mq, wrong):
    with pytest.raises(TypeError):
        mq.publisher().publish(wrong, b"")
    with pytest.raises(TypeError):
        mq.subscriber(wrong)
