"""`rbmq queue`"""

from typing import Annotated, Any

import typer

import rbmq
from rbmq.cli._json_form import object_of
from rbmq.cli._listing import print_lines, print_objects, print_table, say_faults
from rbmq.cli._options import AddressOption, ConfigOption, connect_admin
from rbmq.cli._terminal import say
from rocketnet._core import DEFAULT_ADDRESS, quote, values

app = typer.Typer(help="Watch work queues, and deal with their dead jobs.", no_args_is_help=True)

_Log = Annotated[str, typer.Argument(metavar="LOG", help="The log that holds the jobs.")]
_Group = Annotated[str, typer.Argument(metavar="GROUP", help="The group of workers.")]
_COUNTS = ("workers", "waiting", "delayed", "in_hand", "done", "retries", "dead", "lost")
# Of a reason or a payload in the table, in characters.
_LONGEST_CELL = 60


@app.command("list")
def list_groups(
    log: Annotated[
        str | None, typer.Argument(metavar="LOG", help="Only this log's. Default: every log's.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each.")] = False,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Print each group's workers, and its waiting and dead jobs."""
    with connect_admin(address, config) as admin:
        logs = _chosen(admin.logs(), log)
    groups = [{"log": each["name"]} | group for each in logs for group in each["groups"]]
    if json:
        print_objects(groups)
    else:
        headings = ["log", "group", *(key.replace("_", " ") for key in _COUNTS), "oldest (s)"]
        print_table([headings, *map(_row_of_group, groups)], figures=range(2, len(headings)))
    say_faults(logs)


@app.command()
def dead(
    log: _Log,
    group: _Group,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Print the first N.")] = 100,
    json: Annotated[
        bool,
        typer.Option("--json", help="Print each one whole, as an object that `pub --json` reads."),
    ] = False,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Print a group's dead jobs, in the order in which they died in each shard."""
    with connect_admin(address, config) as admin:
        found = admin.dead_jobs(log, group, limit=limit + 1)
        is_sharded = any(each["name"] == log and each.get("shards", 1) > 1 for each in admin.logs())
    jobs = found[:limit]
    if json:
        print_objects(
            object_of(job, is_sharded) | {"attempt": job.attempt, "reason": job.reason}
            for job in jobs
        )
    else:
        headings = ["shard", "offset", "attempts", "queued", "topic", "reason", "data"]
        first = 0 if is_sharded else 1
        rows = [row[first:] for row in (headings, *map(_row_of_job, jobs))]
        print_table(rows, figures=range(3 - first))
    if len(found) > limit:
        say(f"rbmq: these are only the first {limit}; raise --limit to see more")


@app.command()
def redrive(
    log: _Log, group: _Group, address: AddressOption = DEFAULT_ADDRESS, config: ConfigOption = None
) -> None:
    """Give a group its dead jobs again, and print how many."""
    with connect_admin(address, config) as admin:
        print_lines([str(admin.redrive(log, group))])


@app.command()
def purge(
    log: _Log, group: _Group, address: AddressOption = DEFAULT_ADDRESS, config: ConfigOption = None
) -> None:
    """Remove a group's dead jobs for good, and print how many.

    Jobs that are waiting stay.
    """
    with connect_admin(address, config) as admin:
        print_lines([str(admin.purge_dead(log, group))])


@app.command()
def delete(
    log: _Log, group: _Group, address: AddressOption = DEFAULT_ADDRESS, config: ConfigOption = None
) -> None:
    """Remove a group, with its dead jobs, for good.

    Its workers get an error. The log keeps its messages.
    """
    with connect_admin(address, config) as admin:
        admin.delete_group(log, group)


def _chosen(logs: list[dict[str, Any]], name: str | None) -> list[dict[str, Any]]:
    if any("groups" not in log for log in logs):
        raise rbmq.LogError("the broker is too old to have work queues; upgrade it")
    names = [log["name"] for log in logs]
    if name is not None and name not in names:
        known = values.suggest(name, names) if names else "the broker has none"
        raise rbmq.LogError(f"there is no log {quote(name)}; {known}")
    return [log for log in logs if name in (None, log["name"])]


def _row_of_group(group: dict[str, Any]) -> list[str]:
    counts = (str(group[key]) for key in _COUNTS)
    return [group["log"], group["name"], *counts, f"{group['oldest_age']:.0f}"]


def _row_of_job(job: rbmq.Job) -> list[str]:
    queued = f"{job.timestamp:%Y-%m-%dT%H:%M:%SZ}"
    # A character takes up to four bytes.
    data = job.data[: 4 * _LONGEST_CELL + 1].decode(errors="backslashreplace")
    return [
        str(job.shard),
        str(job.offset),
        str(job.attempt),
        queued,
        job.topic,
        _cut(job.reason or "-"),
        _cut(data),
    ]


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."
