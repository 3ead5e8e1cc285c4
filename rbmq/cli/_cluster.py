"""`rbmq cluster`"""

import contextlib
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import typer

import rbmq
from rbmq._wire.cluster_health import ShardHealth, health_of
from rbmq.cli._listing import print_lines, print_objects, print_table
from rbmq.cli._options import AddressOption, ConfigOption, connect_admin
from rbmq.cli._terminal import say
from rocketnet._core import DEFAULT_ADDRESS, UsageError, parse_address, quote

app = typer.Typer(help="Show a cluster's state, and remove brokers.", no_args_is_help=True)

_SHORTEST_ID = 6


@app.command()
def status(
    json: Annotated[bool, typer.Option("--json", help="Print it as one JSON object.")] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Exit with 1 unless every broker is alive and every copy is in sync."
        ),
    ] = False,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Print the brokers, and each shard's leader and copies."""
    with connect_admin(address, config) as admin:
        cluster = admin.cluster()
        is_current = admin.stats()["cluster"]["etcd_reachable"]
    brokers, shards = cluster["brokers"], health_of(cluster)
    if json:
        print_objects([cluster])
    else:
        _print_brokers(brokers, shards)
        if shards:
            print_lines([""])
            _print_shards(brokers, shards)
    if not is_current:
        say("rbmq: the broker that answered cannot reach etcd, so this may be out of date")
    dead, short = sum(not b["alive"] for b in brokers), sum(not s.is_whole for s in shards)
    if check and (dead or short or not is_current):
        raise rbmq.Error(
            f"the cluster is not known to be whole: {dead} of {len(brokers)} brokers are dead, and "
            f"{short} of {len(shards)} shards lack a leader or a copy"
        )


@app.command()
def remove(
    broker: Annotated[
        str,
        typer.Argument(metavar="ID", help="The broker's id, the start of that, or its address."),
    ],
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Take a broker out of the cluster, for good.

    Its copies are moved to the others first, or made anew there if it is dead.
    """
    with connect_admin(address, config) as admin:
        admin.remove_broker(_id_of(broker, admin.cluster()["brokers"]))


def _id_of(typed: str, brokers: list[dict[str, Any]]) -> str:
    if not typed:
        raise UsageError("the id is empty; `rbmq cluster status` lists the brokers")
    place = None
    with contextlib.suppress(UsageError):
        # Without its port, the start of an id could pass for a host.
        place = str(parse_address(typed)) if ":" in typed else None
    found = [each for each in brokers if each["id"].startswith(typed) or each["address"] == place]
    if not found:
        raise UsageError(
            f"no broker has the id or address {quote(typed)}; `rbmq cluster status` lists them"
        )
    if len(found) > 1:
        ids = " and ".join(each["id"] for each in found)
        raise UsageError(f"{quote(typed)} could be {ids}; give the whole id")
    return str(found[0]["id"])


def _print_brokers(brokers: list[dict[str, Any]], shards: list[ShardHealth]) -> None:
    leads = Counter(shard.leader for shard in shards)
    in_sync = Counter(id for shard in shards for id in shard.in_sync)
    behind = Counter(id for shard in shards for id in shard.behind)
    rows = [
        [
            each["id"],
            each["address"],
            "alive" if each["alive"] else "dead",
            *(str(counts[each["id"]]) for counts in (leads, in_sync, behind)),
        ]
        for each in sorted(brokers, key=lambda each: each["address"])
    ]
    headings = ["broker", "address", "state", "leads", "in sync", "behind"]
    print_table([headings, *rows], figures=range(3, 6))


def _print_shards(brokers: list[dict[str, Any]], shards: list[ShardHealth]) -> None:
    length = _SHORTEST_ID
    while len({each["id"][:length] for each in brokers}) < len({each["id"] for each in brokers}):
        length += 1

    def short(ids: Iterable[str | None]) -> str:
        return " ".join(id[:length] for id in ids if id) or "-"

    rows = [
        [
            *map(str, (each.log, each.shard, each.epoch)),
            short([each.leader]),
            short(each.in_sync),
            short(each.behind),
            each.state,
        ]
        for each in sorted(shards, key=lambda each: (each.log, each.shard))
    ]
    headings = ["log", "shard", "epoch", "leader", "in sync", "behind", "state"]
    print_table([headings, *rows], figures=range(1, 3))
