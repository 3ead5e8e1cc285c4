"""`rbmq log`"""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

import rbmq
from rbmq._wire.encoding import check_pattern
from rbmq._wire.log_settings import LogSettings
from rbmq.cli._listing import print_objects, print_table, say_faults
from rbmq.cli._options import AddressOption, ConfigOption, connect_admin
from rocketnet._core import DEFAULT_ADDRESS, UsageError

app = typer.Typer(help="List, create, change, back up and delete logs.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The log.")]
_FIGURES = {
    "first offset": "first_offset",
    "next offset": "next_offset",
    "bytes": "bytes",
    "max size": "max_size",
    "max age (s)": "max_age",
}
# Each of these has a column only if some log differs from the value given here.
_USUALLY = {"until_done": False, "shards": 1, "copies": 1}
_UNTIL_DONE_HELP = "Remove what every group and consumer is past."
_COPIES_HELP = "How many brokers keep each shard."


@app.command("list")
def list_logs(
    json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object for each, with its consumers.")
    ] = False,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Print each log's offsets, size, limits and topics."""
    with connect_admin(address, config) as admin:
        logs = admin.logs()
    if json:
        print_objects(logs)
    else:
        columns = _FIGURES | {
            key.replace("_", " "): key
            for key, usual in _USUALLY.items()
            if any(log.get(key, usual) != usual for log in logs)
        }
        rows = (_row(log, columns.values()) for log in logs)
        print_table([["name", *columns, "topics"], *rows], figures=range(1, len(columns) + 1))
    say_faults(logs)


@app.command()
def create(
    name: _Name,
    patterns: Annotated[
        list[str],
        typer.Argument(
            metavar="PATTERN", help="The topics to keep. Quote it for the shell: 'flights.>'."
        ),
    ],
    max_age: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Remove older messages: 7d. Default: never."),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove the oldest beyond it: 10GiB. Default: never."),
    ] = None,
    until_done: Annotated[bool, typer.Option("--until-done", help=_UNTIL_DONE_HELP)] = False,
    copies: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"{_COPIES_HELP} Default: 3 in a cluster, and 1 without."),
    ] = None,
    shards: Annotated[
        int,
        typer.Option(
            metavar="N", help="Spread its topics over N shards, each with its own order, for good."
        ),
    ] = 1,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Keep every later message that matches on disk.

    Doing the same again changes nothing.
    """
    settings: dict[str, Any] = {"max_age": max_age, "max_size": max_size}
    settings |= {"copies": copies, "shards": shards}
    _check(patterns, settings)
    with connect_admin(address, config) as admin:
        admin.create_log(name, patterns, until_done=until_done, **settings)


@app.command()
def update(
    name: _Name,
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATTERN]...", help="All the topics to keep, in place of those that it has."
        ),
    ] = None,
    max_age: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Remove older messages: 7d, or none.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove the oldest beyond it: 10GiB, or none."),
    ] = None,
    until_done: Annotated[
        bool | None, typer.Option("--until-done/--no-until-done", help=_UNTIL_DONE_HELP)
    ] = None,
    copies: Annotated[int | None, typer.Option(metavar="N", help=_COPIES_HELP)] = None,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Change a log's topics, limits or copies while it runs.

    What is not given stays as it is.
    """
    changes: dict[str, Any] = {
        key: None if limit.strip().lower() == "none" else limit
        for key, limit in {"max_age": max_age, "max_size": max_size}.items()
        if limit is not None
    }
    if copies is not None:
        changes["copies"] = copies
    _check(patterns or [], changes)
    if patterns:
        changes["topics"] = patterns
    if until_done is not None:
        changes["until_done"] = until_done
    if not changes:
        raise UsageError(
            "there is nothing to change; "
            "give patterns, --max-age, --max-size, --until-done or --copies"
        )
    with connect_admin(address, config) as admin:
        admin.update_log(name, **changes)


@app.command()
def backup(
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="A new or empty folder on this machine.")
    ],
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Copy all the logs, consumers and groups of a running broker.

    A broker starts on the copy with --data-dir FOLDER.
    """
    with connect_admin(address, config) as admin:
        admin.backup(folder)


@app.command()
def delete(
    name: _Name, address: AddressOption = DEFAULT_ADDRESS, config: ConfigOption = None
) -> None:
    """Remove a log, with its messages and consumers, for good."""
    with connect_admin(address, config) as admin:
        admin.delete_log(name)


def _check(patterns: list[str], limits: dict[str, Any]) -> None:
    for pattern in patterns:
        check_pattern(pattern)
    for key, limit in limits.items():
        try:
            LogSettings.read(**{key: limit})
        except rbmq.ConfigError as error:
            raise typer.BadParameter(
                str(error).removeprefix(f"{key}: "), param_hint=f"--{key.replace('_', '-')}"
            ) from None


def _row(log: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [log["name"], *(_figure(log[key]) for key in keys), " ".join(log["topics"])]


def _figure(number: float | None) -> str:
    if isinstance(number, bool):
        return "yes" if number else "no"
    return "-" if number is None else str(round(number, 6)).removesuffix(".0")
