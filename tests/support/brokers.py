"""A broker and its clients for tests."""

import rbmq
from tests.support.children import pause, say
from tests.support.waiting import BRIEF, WAIT, until

SMALL_BUFFER = 64 * 1024
# The max_message_size of tests that exceed it.
LIMIT = 100_001
# This many numbered messages overfill all the small buffers from a publisher to a subscriber.
FLOOD = 1500


def numbered(number, size=1000):
    return number.to_bytes(8, "little") * (size // 8)


def record_size(size):
    """What a message with a short topic and no headers takes of a buffer."""
    return 16 + size + -size % 8


def publish_numbered(pub, numbers, topic="t", size=1000):
    for number in numbers:
        pub.publish(topic, numbered(number, size))


def expect_numbered(sub, numbers, size=1000):
    for number in numbers:
        assert sub.receive(timeout=WAIT).data == numbered(number, size), f"message {number}"


def publish_until_held(pub, topic="t"):
    """Returns how many numbered messages were accepted before one timed out."""
    # These fit for certain, yet overfill the subscriber. A busy machine cannot stop it short.
    sure = 90
    for number in range(FLOOD):
        try:
            pub.publish(topic, numbered(number), timeout=WAIT if number < sure else BRIEF)
        except TimeoutError:
            assert number >= sure
            return number
    raise AssertionError("nothing holds the publisher back")


def await_backlog(source, count, size):
    """Waits until so many messages of the newest publisher are held back in the broker.

    `source` is a `Broker` or an `Admin`. Each has `size` bytes, a short topic and no headers.
    """

    def are_there():
        newest = source.stats()["publishers"][-1]
        return newest["held_by"] and newest["backlog"] >= count * record_size(size)

    until(are_there)


def is_held(source):
    """Whether a subscriber holds a publisher back. `source` is a `Broker` or an `Admin`."""
    return any(each["held_by"] for each in source.stats()["publishers"])


def await_holder(source):
    until(lambda: is_held(source))


def receive_until(sub, topic):
    """The messages that precede the first one on `topic`."""
    messages = []
    while (message := sub.receive(timeout=WAIT)).topic != topic:
        messages.append(message)
    return messages


def serve(listen):
    """The script of a broker in a process of its own."""
    with rbmq.Broker(listen) as broker:
        say(broker.address)
        pause()


class Clients:
    def __init__(self, address, config, own):
        self.address = address
        self.config = config
        self._own = own

    def publisher(self, **options):
        options = {"config": self.config, "timeout": WAIT, **options}
        return self._own(rbmq.Publisher(self.address, **options))

    def subscriber(self, *patterns, **options):
        options = {"config": self.config, "timeout": WAIT, **options}
        return self._own(rbmq.Subscriber(self.address, *patterns, **options))

    def admin(self):
        return self._own(rbmq.Admin(self.address, config=self.config, timeout=WAIT))

    def still_serves(self):
        with self.subscriber("probe") as sub, self.publisher() as pub:
            pub.publish("probe", b"alive")
            return sub.receive(timeout=WAIT).data == b"alive"


class Embedded(Clients):
    def __init__(self, listen, config, own):
        self.broker = own(rbmq.Broker(listen, config=config))
        super().__init__(self.broker.address, config, own)

    def names(self, kind):
        return [client["name"] for client in self.broker.stats()[kind]]


class Separate(Clients):
    def __init__(self, listen, config, own, spawn):
        self.process = spawn(serve, listen, config=config)
        super().__init__(self.process.hear(), config, own)
