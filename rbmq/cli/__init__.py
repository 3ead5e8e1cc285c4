"""The `rbmq` command: its subcommands, and how a failure becomes a line and an exit status."""

import io
import logging
import sys
from typing import Annotated, Any, NoReturn

import typer

from rbmq._wire.errors import InvalidFilter, InvalidTopic
from rbmq.cli import (
    _bench,
    _broker,
    _cluster,
    _consumer,
    _doctor,
    _log,
    _plan,
    _pub,
    _queue,
    _request,
    _sub,
    _top,
)
from rbmq.cli._listing import print_lines
from rbmq.cli._signals import unwind_on_sigterm
from rbmq.cli._terminal import LogFormatter, fill_closed_streams, say
from rocketbufs import Error
from rocketnet._core import UsageError

__all__ = ["main"]

_FAILURE = 1
_WRONG_USAGE = 2
# Click's UsageError. Some versions of Typer bring their own Click, and none exports this class.
_BadArguments: Any = typer.BadParameter.__base__

_app = typer.Typer(
    help="RBMQ: publish and subscribe, fast, without losing a message to a slow reader.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_app.command()(_broker.broker)
_app.command()(_pub.pub)
_app.command()(_sub.sub)
_app.command()(_request.request)
_app.add_typer(_log.app, name="log")
_app.add_typer(_consumer.app, name="consumer")
_app.add_typer(_queue.app, name="queue")
_app.add_typer(_cluster.app, name="cluster")
_app.command()(_top.top)
_app.command()(_bench.bench)
_app.command()(_plan.plan)
_app.command()(_doctor.doctor)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib import metadata  # The subcommands start faster without it.

        try:
            print_lines([f"rbmq {metadata.version('rocketbufs')}"])
        except metadata.PackageNotFoundError:
            raise Error("this copy of rocketbufs is not installed, so it has no version") from None
        raise typer.Exit


@_app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line in `sys.argv`, and exit."""
    fill_closed_streams()
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    unwind_on_sigterm()
    try:
        sys.exit(_app(prog_name="rbmq", standalone_mode=False) or 0)
    except _BadArguments as error:
        # Typer would show the user's words as they are, and at any length.
        error.show(shown := io.StringIO())
        for line in shown.getvalue().removesuffix("\n").split("\n"):
            say(line)
        sys.exit(_WRONG_USAGE)
    except (InvalidFilter, InvalidTopic, UsageError) as error:
        _fail(error, _WRONG_USAGE)
    except (Error, OSError) as error:
        _fail(error, _FAILURE)


def _fail(error: Exception, status: int) -> NoReturn:
    text = f"rbmq: {error}"
    # Only a bad filter takes several lines, the last of which points at the place.
    for line in text.split("\n") if isinstance(error, InvalidFilter) else [text]:
        say(line)
    sys.exit(status)
