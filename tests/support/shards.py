"""A broker with a sharded log, and messages that reach all its shards."""

from collections import defaultdict

from tests.support.logs import Logged, config_with_logs
from tests.support.waiting import WAIT

SHARDS = 4
TOPICS = [f"t.{number}" for number in range(32)]


class Sharded(Logged):
    """It has the log "t", which keeps t and t.>."""

    def __init__(self, listen, make_config, own, data_dir, shards=SHARDS, **settings):
        config = config_with_logs(make_config, data_dir, {"t": {"shards": shards, **settings}})
        super().__init__(listen, config, own, data_dir)

    def fill(self, numbers, topics=TOPICS, size=0):
        """Each number goes to the next topic. They are on disk when it returns."""
        with self.publisher() as pub:
            pub.publish_batch((topics[n % len(topics)], b"%*d" % (size, n)) for n in numbers)
            pub.flush(WAIT)

    def ends(self):
        return {k: each["next_offset"] for k, each in enumerate(self.entry()["by_shard"])}

    def topic_of_each_shard(self):
        """It learns them by publishing once on every topic."""
        self.fill(range(len(TOPICS)))
        with self.reader(end="latest") as reader:
            topics = {message.shard: message.topic for message in reader}
        assert len(topics) == SHARDS
        return topics


def numbers_of(messages):
    return sorted(int(bytes(message.data)) for message in messages)


def offsets_by_shard(messages):
    offsets = defaultdict(list)
    for message in messages:
        offsets[message.shard].append(message.offset)
    return dict(offsets)


def receive(reader, count):
    return [reader.receive(WAIT) for _ in range(count)]
