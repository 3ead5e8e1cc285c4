"""`rbmq log`"""

import contextlib
import os
from typing import Annotated, Any

import msgspec
import typer

import rbmq
from rbmq._wire.encoding import check_pattern
from rbmq._wire.log_settings import LogSettings
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rbmq.cli._terminal import STDOUT, printable, printable_json, say, write
from rocketnet._core import DEFAULT_ADDRESS

app = typer.Typer(help="List, create and delete the broker's logs.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The log.")]
_FIGURES = {
    "first offset": "first_offset",
    "next offset": "next_offset",
    "bytes": "bytes",
    "max size": "max_size",
    "max age (s)": "max_age",
}


@app.command("list")
def list_logs(
    json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object for each, with its consumers.")
    ] = False,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Print each log's offsets, size, limits and topics."""
    with rbmq.Admin(address, config=config, token=token(), timeout=ONE_TRY) as admin:
        logs = admin.logs()
    lines = list(map(_to_json, logs)) if json else _table(logs)
    with contextlib.suppress(BrokenPipeError):
        write("".join(f"{line}\n" for line in lines).encode())
    for log in logs:
        if log["error"]:
            say(f"the log {log['name']!r} is in trouble: {log['error']}")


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
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Keep every later message that matches on disk.

    Doing the same again changes nothing.
    """
    for pattern in patterns:
        check_pattern(pattern)
    for key, limit in {"max_age": max_age, "max_size": max_size}.items():
        try:
            LogSettings.read(**{key: limit})
        except rbmq.ConfigError as error:
            raise typer.BadParameter(
                str(error).removeprefix(f"{key}: "), param_hint=f"--{key.replace('_', '-')}"
            ) from None
    with rbmq.Admin(address, config=config, token=token(), timeout=ONE_TRY) as admin:
        admin.create_log(name, patterns, max_age=max_age, max_size=max_size)


@app.command()
def delete(
    name: _Name, address: AddressOption = DEFAULT_ADDRESS, config: ConfigOption = None
) -> None:
    """Remove a log, with its messages and consumers, for good."""
    with rbmq.Admin(address, config=config, token=token(), timeout=ONE_TRY) as admin:
        admin.delete_log(name)


def _to_json(log: dict[str, Any]) -> str:
    line = msgspec.json.encode(log).decode()
    return printable_json(line) if os.isatty(STDOUT) else line


def _table(logs: list[dict[str, Any]]) -> list[str]:
    """The topics come last, since they alone can be long, or have characters of any width."""
    rows = [["name", *_FIGURES, "topics"]] + [
        [log["name"], *(_figure(log[key]) for key in _FIGURES.values()), " ".join(log["topics"])]
        for log in logs
    ]
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        printable("  ".join([name.ljust(first), *map(str.rjust, figures, widths), topics]))
        for name, *figures, topics in rows
    ]


def _figure(number: float | None) -> str:
    return "-" if number is None else str(round(number, 6)).removesuffix(".0")
