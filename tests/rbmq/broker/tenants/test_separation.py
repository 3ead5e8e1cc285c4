"""Two tenants use the same names for everything, and neither notices the other."""

import json
import random

import pytest

import rbmq
from tests.support.nats import pub as nats_pub
from tests.support.waiting import WAIT, until

TOPICS = ["t.a", "t.b", "other"]


class Team:
    """Makes every kind of call, and knows what each has to give if nobody else is there.

    Its clients are spread over `places`, which are those of one user at each broker.
    """

    def __init__(self, name, places, dice):
        self.name, self.places, self.dice = name, places, dice
        self.count, self.batches = 0, 0
        self.log = self.consumed = self.worked = None
        self.live, self.shared = [], []
        self.pub, self.admin = self.place.publisher(name=name), self.place.admin()
        self.sub = self.place.subscriber("t.>", "other", name=name)
        self.member = self.place.subscriber("t.>", group="g", where="n IS NULL", name=name)
        self.service = self.place.subscriber("ask", name=name)
        self.talker = self.place.talker("t.>", "other", name=name)
        self.caller = self.place.talker(name=name)

    @property
    def place(self):
        return self.dice.choice(self.places)

    def _next(self, topic):
        self.count += 1
        data = f"{self.name} {self.count}".encode()
        self.live.append(data)
        if topic != "other":
            self.shared.append(data)
            if self.log is not None:
                self.log.append(data)
        return data

    def publish(self):
        topic = self.dice.choice(TOPICS)
        options = self.dice.choice([{}, {"ttl": 600}, {"urgent": True}])
        self.pub.publish(topic, self._next(topic), **options)
        self.pub.flush(WAIT)
        self.check_live()

    def publish_over_nats(self):
        topic = self.dice.choice(TOPICS)
        assert self.caller.sync(nats_pub(topic, self._next(topic))) == []
        self.check_live()
        if self.log is not None:
            until(lambda: self.place.entry()["next_offset"] == len(self.log))

    def commit_a_batch(self):
        if self.log is not None:
            self.batches += 1
            self.place.commit(self.batches, self.place.stage([self._next("t.a")], "t.a"))
            self.check_live()

    def check_live(self):
        assert [self.sub.receive(WAIT).data for _ in self.live] == self.live
        assert [self.talker.read().payload for _ in self.live] == self.live
        assert [self.member.receive(WAIT).data for _ in self.shared] == self.shared
        self.live, self.shared = [], []

    def request(self):
        self.caller.send("SUB box 1", "UNSUB 1 1", nats_pub("ask", self.name.encode(), "box"))
        asked = self.service.receive(WAIT)
        asked.reply(asked.data)
        assert self.caller.read().payload == self.name.encode()
        with pytest.raises(rbmq.NoResponders):
            self.pub.request("nobody", b"", timeout=WAIT)

    def create_or_delete(self):
        is_nats = self.dice.random() < 0.5
        if self.log is None and is_nats:
            answer = self.caller.ask("$JS.API.STREAM.CREATE.t", {"subjects": ["t.>"]})
            assert (answer["config"]["name"], answer["state"]["messages"]) == ("t", 0)
        elif self.log is None:
            self.admin.create_log("t", ["t.>"], copies=len(self.places))
        elif self.dice.random() < 0.7:
            return self.admin.update_log("t", max_age=self.dice.randrange(1000, 2000))
        elif is_nats:
            assert self.caller.ask("$JS.API.STREAM.DELETE.t")["success"]
        else:
            self.admin.delete_log("t")
        self.log, self.consumed, self.worked = ([], 0, 0) if self.log is None else (None,) * 3
        return None

    def consume(self):
        if self.log is None:
            with pytest.raises(rbmq.LogError, match="there is no log 't'; the broker has none"):
                self.place.reader()
            return
        with self.place.reader(consumer="c", end="latest") as reader:
            messages = list(reader)
            assert [each.data for each in messages] == self.log[self.consumed :]
            if messages:
                reader.commit(messages[-1])
        self.consumed = len(self.log)
        if self.dice.random() < 0.3:
            self.admin.reset_consumer("t", "c", "earliest")
            self.consumed = 0

    def work(self):
        if self.log is None:
            return
        with self.place.worker() as worker:
            for data in self.log[self.worked :]:
                job = worker.receive(WAIT)
                assert job.data == data
                job.reject("no")
        dead = self.admin.dead_jobs("t", "g", limit=1000)
        assert [job.data for job in dead] == self.log[self.worked :]
        assert self.admin.purge_dead("t", "g") == len(dead)
        self.worked = len(self.log)
        if self.dice.random() < 0.3:
            self.admin.delete_group("t", "g")
            self.worked = 0

    def pull(self):
        made = self.caller.ask(
            "$JS.API.CONSUMER.DURABLE.CREATE.t.p",
            {"config": {"durable_name": "p", "ack_policy": "explicit"}},
        )
        if self.log is None:
            assert made["error"]["code"] == 404
            return
        puller = self.place.talker("jobs")
        for data in self.log:
            puller.send(nats_pub("$JS.API.CONSUMER.MSG.NEXT.t.p", b"1", "jobs"))
            assert puller.read().payload == data
        puller.close()
        assert self.caller.ask("$JS.API.CONSUMER.DELETE.t.p")["success"]

    def look(self):
        names = [] if self.log is None else ["t"]
        assert [(log["name"], log["next_offset"]) for log in self.admin.logs()] == [
            (name, len(self.log)) for name in names
        ]
        assert (self.caller.ask("$JS.API.STREAM.NAMES")["streams"] or []) == names
        stats = self.admin.stats()
        clients = [*stats["publishers"], *stats["subscribers"], *stats["groups"]]
        assert {each["tenant"] for each in clients} <= {None if self.name == "root" else self.name}
        assert stats["messages_in"] <= 10 * (self.count + 20)
        return json.dumps(stats)


CALLS = [Team.publish, Team.publish_over_nats] * 3
CALLS += [Team.commit_a_batch, Team.request, Team.create_or_delete, Team.create_or_delete]
CALLS += [Team.consume, Team.work, Team.pull]


def play(places, seed, steps):
    dice = random.Random(seed)
    teams = [Team(name, places[name], dice) for name in ("acme", "zeta", "root")]
    for _ in range(steps):
        dice.choice(CALLS)(team := dice.choice(teams))
        if team.name != "root" and dice.random() < 0.2:
            seen = team.look()
            assert not [other for other in teams if other is not team and other.name in seen]
    for team in teams:
        team.publish()  # Whatever had leaked to it would come first.


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_no_call_shows_or_changes_anything_of_another_tenant(share, seed):
    mq = share(acme={}, zeta={})
    play({name: [mq[name]] for name in ("acme", "zeta", "root")}, seed, 200)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))]
)
def test_nor_in_a_cluster(share_cluster, seed):
    play(share_cluster(acme={}, zeta={})[1], seed, 120)


@pytest.fixture
def mq(share):
    mq = share(acme={}, zeta={})
    mq["acme"].admin().create_log("secrets", ["t"])
    return mq


@pytest.mark.parametrize(
    "name", ["secrets", "acme:secrets", "secret", ":secrets", "../acme:secrets"]
)
def test_another_tenants_log_cannot_be_named(mq, name):
    zeta, admin = mq["zeta"], mq["zeta"].admin()
    for call in (
        lambda: zeta.reader(log=name),
        lambda: mq["root"].reader(log=name),
        lambda: zeta.worker(log=name),
        lambda: admin.delete_log(name),
        lambda: admin.update_log(name, max_age=1),
        lambda: admin.dead_jobs(name, "g"),
        lambda: admin.reset_consumer(name, "c", "earliest"),
    ):
        with pytest.raises(rbmq.Error, match=r"there is no log|cannot name") as raised:
            call()
        assert "did you mean" not in str(raised.value)
    assert mq["acme"].entry("secrets")["max_age"] is None


def test_nor_through_jetstream(mq):
    for user in ("zeta", "root"):
        for verb in ("INFO", "DELETE", "CREATE"):
            assert "error" in mq[user].talker().ask(f"$JS.API.STREAM.{verb}.acme:secrets")
    assert mq["acme"].entry("secrets")["topics"] == ["t"]


def test_the_operator_sees_and_manages_all(mq):
    root = mq["root"].admin()
    mq["acme"].subscriber("t", name="one")
    root.create_log("zeta:secrets", ["t"], max_age=5)
    assert mq["zeta"].entry("secrets")["max_age"] == 5
    assert [log["name"] for log in root.logs()] == ["acme:secrets", "zeta:secrets"]
    stats = root.stats()
    assert [each["name"] for each in stats["tenants"]] == [None, "acme", "zeta"]
    assert [(each["tenant"], each["name"]) for each in stats["subscribers"]] == [("acme", "one")]
    root.delete_log("acme:secrets")
    assert mq["acme"].admin().logs() == []
    with pytest.raises(ValueError, match="no tenant 'acne'"):
        root.create_log("acne:secrets", ["t"])


def test_what_concerns_all_needs_the_operator(mq, tmp_path):
    admin = mq["acme"].admin()
    for call in (lambda: admin.backup(tmp_path / "copy"), admin.cluster):
        with pytest.raises(rbmq.NotAuthorized, match="admin of the tenant 'acme' only"):
            call()


def test_logs_stay_with_their_tenants_through_a_restart_and_a_backup(mq, tmp_path):
    with mq["acme"].publisher() as pub:
        pub.publish("t", b"kept")
    mq["root"].admin().backup(tmp_path / "copy")
    mq.settings["broker"]["data_dir"] = str(tmp_path / "copy")
    mq.restart()
    assert mq["acme"].payloads("secrets") == [b"kept"]
    assert mq["zeta"].admin().logs() == []
    assert mq.tenant("acme")["disk"] > 0 == mq.tenant("zeta")["disk"]


def test_a_tenants_messages_cross_a_cluster_through_the_loss_of_a_broker(share_cluster):
    cluster, places = share_cluster(3, in_process=False, acme={})
    first, second, _ = places["acme"]
    sub, pub = second.subscriber("t"), first.publisher()
    pub.publish_many("t", [b"%d" % n for n in range(1000)])
    pub.flush(WAIT)
    cluster.brokers[0].stop()
    pub.publish_many("t", [b"%d" % n for n in range(1000, 2000)])
    assert [int(sub.receive(WAIT).data) for _ in range(2000)] == list(range(2000))
