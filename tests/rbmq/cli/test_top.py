import json
import os
import re
import signal
import time
from datetime import UTC, datetime

import pytest

import rbmq
from rbmq.cli._top.figures import amount, size
from rbmq.cli._top.frame import frame
from rbmq.cli._top.rates import rates_between
from rbmq.cli._top.samples import Sample, Sampler
from tests.support.brokers import Clients, await_holder, publish_until_held
from tests.support.jobs import await_group, queue_jobs, take
from tests.support.monitoring import AWKWARD_NAMES
from tests.support.tenants import Shared, tenants_in
from tests.support.users import token, user_keys
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only

INTERVAL = 0.05
TOP = ("top", "--interval", str(INTERVAL))


@pytest.fixture
def clients(broker, small_config, own):
    return Clients(broker.address, small_config, own)


@pytest.fixture
def held(broker, clients):
    """The subscriber "slow" holds the publisher "etl" back."""
    sub = clients.subscriber("t", name="slow")
    publish_until_held(clients.publisher(name="etl"))
    await_holder(broker)
    yield
    sub.close()


def next_sample(top, wanted):
    return until(lambda: wanted(sample := json.loads(top.out_line())) and sample)


def test_json_is_one_object_for_each_interval_with_stats_and_rates(start, held):
    began = time.monotonic()
    status, out, err = start(*TOP, "--json", "--count", "2").finish()
    elapsed = time.monotonic() - began
    first, sample = map(json.loads, out.splitlines())
    assert (status, err, sample["error"]) == (0, "", None)
    assert sample["stats"]["publishers"][0]["held_by"] == "slow"
    assert sample["rates"]["publishers"][0]["id"] == sample["stats"]["publishers"][0]["id"]
    blocked = sample["stats"]["blocked_seconds"] - first["stats"]["blocked_seconds"]
    assert blocked >= INTERVAL
    assert blocked / elapsed <= sample["rates"]["blocked_seconds"] <= blocked / INTERVAL
    assert sample["rates"]["blocked_share"] == min(1, sample["rates"]["blocked_seconds"])


def test_a_pipe_gets_plain_frames_that_begin_with_who_holds_whom_back(start, clients, held):
    for name in AWKWARD_NAMES:
        clients.subscriber("[red]\x1b", name=name)
    status, out, _ = start(*TOP, "--count", "1").finish()
    text = out.decode()
    heading, hold = (line.split() for line in text.splitlines()[5:7])
    assert (status, heading[0], hold[0], hold[-1]) == (0, "SLOW", "slow", "etl")
    assert text.replace("\n", "").isprintable()
    for shown in ["[/bold] :smile:", r"two\nlines", r"\x1b[2J", r"block: [red]\x1b"]:
        assert shown in text


def test_it_shows_each_queue_with_the_deserted_first_and_the_queue_of_each_worker(run, logged):
    queue_jobs(logged, range(9))
    logged.worker(group="no\x1bbody").close()
    done, dead, retried, _ = take(logged.worker(name="w"), 4)
    done.ack()
    dead.reject()
    retried.retry(60)
    await_group(logged, waiting=6, delayed=1, in_hand=1, dead=1)
    tables = run(*TOP, "--count", "1")[1].decode().split("\n\n")
    assert tables[1].splitlines()[1].endswith("  queue t/g: >")
    heading, deserted, busy = tables[3].splitlines()
    assert heading.split() == ["QUEUE", "waiting", "oldest", "done/s", "retries", "dead", "workers"]
    assert re.fullmatch(r"t/no\\x1bbody +9 +\S+ s +0 +0 +0  0", deserted)
    assert re.fullmatch(r"t/g +6 +\S+ s +0 +1 +1  1; 1 in hand, 1 delayed", busy)


def test_an_operator_sees_each_tenant_and_a_tenant_only_itself(
    run, listen, config, own, tmp_path, monkeypatch
):
    keys = tenants_in(tmp_path, acme={}, zeta={"max_connections": 1})
    mq = Shared(listen, config, own, tmp_path, broker=keys)
    mq["zeta"].subscriber("t", name="audit")

    def screen(user):
        monkeypatch.setenv("RBMQ_TOKEN", token(user))
        return run(*TOP, "--count", "1", "--address", mq.address)[1].decode()

    totals, tenants, subscribers = screen("root").strip().split("\n\n")
    assert re.search(r"memory \S+ KiB of \S+ [MGT]iB", totals)
    assert re.fullmatch(
        r"zeta +0 B +0 B +\S+ KiB +0 B +1  max_connections 100%", tenants.split("\n")[1]
    )
    assert "zeta:audit" in subscribers
    assert re.findall("acme|zeta|default", screen("acme")) == ["acme"]


def test_the_rates_of_a_group_follow_its_log_and_its_name(broker):
    def reading(done):
        logs = [
            {
                "id": log,
                "next_offset": 0,
                "groups": [{"name": name, "done": n, "retries": 2 * n} for name, n in each.items()],
            }
            for log, each in done.items()
        ]
        return broker.stats() | {"logs": logs}

    before, after = {1: {"g": 10}, 2: {"g": 50}}, {1: {"a": 4, "g": 30}, 3: {"g": 60}}
    assert [log["groups"] for log in rates_between(reading(before), reading(after), 2)["logs"]] == [
        [{"name": "a", "done": 2, "retries": 4}, {"name": "g", "done": 10, "retries": 20}],
        [{"name": "g", "done": 30, "retries": 60}],
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_exits_0_and_restores_the_terminal(start, broker, terminal, number):
    device, read_line = terminal
    top = start("top", stdout=device, env={"TERM": "xterm"})
    assert "\x1b[?1049h" in read_line()
    top.send_signal(number)
    assert top.finish() == (0, None, "")
    os.write(device, b"the end\n")
    rest = ""
    while "the end" not in rest:
        rest += read_line()
    assert "\x1b[?1049l" in rest
    assert "\x1b[?25h" in rest


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_reader_that_leaves_is_no_failure(start, broker, form):
    top = start(*TOP, *form)
    top.out_line()
    top.stdout.close()
    assert (top.wait(WAIT), top.stderr.read()) == (0, b"")


def test_it_says_that_the_broker_is_away_and_carries_on(start, broker, restart):
    top = start(*TOP, "--json")
    top.out_line()
    broker.close()
    assert next_sample(top, lambda sample: "away" in (sample["error"] or ""))["stats"] is None
    assert "the broker is away; it last answered" in json.loads(top.out_line())["error"]
    restart()
    assert next_sample(top, lambda sample: sample["stats"])["rates"] is None
    assert next_sample(top, lambda sample: sample["rates"])["error"] is None


def test_no_rate_spans_a_restart_between_two_samples(broker, clients, restart, config, own, caplog):
    sampler = own(Sampler(broker.address, config, None))
    assert clients.still_serves()
    sampler.take()
    restart()
    until(lambda: "the admin has reconnected" in caplog.text)
    sample = sampler.take()
    assert (sample.stats["messages_in"], sample.rates, sample.error) == (0, None, None)
    assert sampler.take().rates["messages_in"] == 0


def test_it_needs_the_token_of_an_admin(start, own, listen, make_config, tmp_path):
    config = make_config(broker=user_keys(tmp_path, ops={"admin": True}, etl={}))
    address = own(rbmq.Broker(listen, config=config)).address
    for user, status in [("ops", 0), ("etl", 1)]:
        top = start(*TOP, "--count", "1", "--address", address, env={"RBMQ_TOKEN": token(user)})
        assert top.finish()[0] == status


@pytest.mark.parametrize(
    ("users", "cause"),
    [({"etl": {"admin": True}}, "no user with this token"), ({"ops": {}}, "'ops' is no admin")],
)
def test_it_exits_1_if_the_broker_refuses_it_after_a_restart(
    start, own, listen, make_config, tmp_path, users, cause
):
    config = make_config(broker=user_keys(tmp_path, ops={"admin": True}))
    first = own(rbmq.Broker(listen, config=config))
    top = start(*TOP, "--json", "--address", first.address, env={"RBMQ_TOKEN": token("ops")})
    assert json.loads(top.out_line())["error"] is None
    first.close()
    next_sample(top, lambda sample: "away" in (sample["error"] or ""))
    own(rbmq.Broker(first.address, config=make_config(broker=user_keys(tmp_path, **users))))
    status, _, err = top.finish()
    assert status == 1
    assert cause in err


@pytest.mark.parametrize(("blocked", "share"), [(0, 0), (1, 0.25), (4, 1), (9, 1)])
def test_the_blocked_share_is_the_mean_over_the_publishers(broker, blocked, share):
    publishers = [{"id": id, "messages": 0, "bytes": 0} for id in range(2)]
    before = broker.stats() | {"publishers": publishers, "blocked_seconds": 7}
    after = before | {"blocked_seconds": 7 + blocked}
    assert rates_between(before, after, 2)["blocked_share"] == share


def test_rates_follow_ids_and_not_names_or_places(broker):
    def reading(counts):
        publishers = [{"id": id, "messages": count, "bytes": 0} for id, count in counts.items()]
        return broker.stats() | {"publishers": publishers}

    rates = rates_between(reading({1: 500, 2: 10, 3: 9}), reading({2: 30, 3: 0, 4: 8}), 2)
    assert {each["id"]: each["messages"] for each in rates["publishers"]} == {2: 10, 3: 0, 4: 4}


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (40, 12), (1, 1)])
def test_a_crowd_fits_the_screen_with_the_worst_first_and_the_rest_counted(
    broker, held, width, height
):
    stats, crowd = broker.stats(), range(1000)
    calm = {"name": "語" * 255, "held_by": None, "backlog": 0}
    for kind in ("publishers", "subscribers"):
        stats[kind][:0] = [stats[kind][0] | calm | {"id": -1 - n} for n in crowd]
    log = {"bytes": 0, "first_offset": 0, "next_offset": 0, "topics": ["t"], "error": None}
    consumers = [{"name": f"c{n}", "lag": n} for n in crowd]
    stats["logs"] = [log | {"name": f"l{n}", "consumers": []} for n in crowd]
    stats["logs"].append(log | {"name": "bad", "error": "[b]full\n", "consumers": consumers})
    lines = frame(Sample(datetime.now(UTC), broker.address, stats), width, height)
    assert len(lines) == height
    assert max(line.cell_len for line in lines) <= width
    if height >= 24:
        tables = [each.splitlines() for each in "\n".join(map(str, lines)).split("\n\n")[2:]]
        assert [table[1].split()[0] for table in tables] == ["etl", "slow", "bad", "c999"]
        assert tables[1][-1] == f"… and {1001 - len(tables[1][1:-1]):,} more"
        assert tables[2][1].endswith(r"[b]full\n")


def test_figures_round_into_the_next_unit():
    numbers = [None, 0.0, 0.5, 7, 9999, 9999.6, 999_600, 2**64]
    assert " ".join(map(amount, numbers)) == "- 0 0.5 7 9,999 10.0k 1.0M 18.4E"
    assert list(map(size, [999, 1000, 1023 << 10])) == ["999 B", "1.0 KiB", "1.0 MiB"]
