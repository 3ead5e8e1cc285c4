"""Looking at the copies of a log in a cluster, and at what its clients see."""

import rbmq
from tests.support.brokers import numbered
from tests.support.log_files import files_of, parse
from tests.support.waiting import WAIT, until

SIZE = 16


def create(cluster, name="t", **settings):
    """Returns its leader, and then its followers."""
    with cluster.admin() as admin:
        admin.create_log(name, [name, f"{name}.>"], **settings)
    return roles(cluster, name)


def roles(cluster, name="t"):
    leader = cluster.leader_of(name)
    copies = cluster.shards(name)[0]["copies"]
    return leader, *(each for each in cluster.brokers if each.id in copies and each is not leader)


def append(clients, numbers, topic="t", size=SIZE):
    with clients.publisher() as pub:
        for number in numbers:
            pub.publish(topic, numbered(number, size))
        pub.flush(WAIT)


def number_of(data):
    return int.from_bytes(data[:8], "little")


def read(clients, log="t", **options):
    """The numbers of all that a reader is shown."""
    with clients.subscriber(">", log=log, end="latest", **options) as reader:
        numbers = []
        try:
            while True:
                numbers += (number_of(each.data) for each in reader.receive_many(timeout=WAIT))
        except EOFError:
            return numbers


def folder_of(broker, log="t"):
    return broker.data_dir / "logs" / log


def stored(broker, log="t"):
    """The numbers in a broker's files, or None if they are changing."""
    try:
        batches = [
            batch for path in files_of(folder_of(broker, log)) for batch in parse(path).batches
        ]
    except (AssertionError, OSError, ValueError):
        return None
    return [number_of(record.data) for batch in batches for record in batch.records]


def await_stored(brokers, numbers, log="t"):
    for broker in brokers:
        until(lambda broker=broker: stored(broker, log) == list(numbers))


def in_sync(broker, log="t"):
    """As that broker sees it."""
    with rbmq.Admin(broker.address, config=broker.config, timeout=WAIT) as admin:
        return set(
            next(each for each in admin.cluster()["shards"] if each["log"] == log)["in_sync"]
        )


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    with path.open("r+b") as file:
        file.write(data)
