"""`rbmq consumer`"""

from typing import Annotated

import typer

from rbmq.cli._options import AddressOption, ConfigOption, connect_admin
from rbmq.cli._places import parse_start
from rocketnet._core import DEFAULT_ADDRESS

app = typer.Typer(help="Reset and delete the consumers of a log.", no_args_is_help=True)

_Log = Annotated[str, typer.Argument(metavar="LOG", help="The log that it reads.")]
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The consumer.")]


@app.command()
def reset(
    log: _Log,
    name: _Name,
    start: Annotated[
        str,
        typer.Argument(
            metavar="START",
            help="earliest, latest, an offset, a time such as 2026-01-31T09:00Z, "
            "or offsets by shard: 0=1500,1=1320.",
        ),
    ],
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Move a consumer to another place in its log.

    Its reader gets an error, and the next one starts there.
    """
    place = parse_start(start, "START")
    with connect_admin(address, config) as admin:
        admin.reset_consumer(log, name, place)


@app.command()
def delete(
    log: _Log, name: _Name, address: AddressOption = DEFAULT_ADDRESS, config: ConfigOption = None
) -> None:
    """Forget a consumer's place, for good.

    Its reader gets an error.
    """
    with connect_admin(address, config) as admin:
        admin.delete_consumer(log, name)
