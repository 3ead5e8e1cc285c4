"""The options that several subcommands take."""

import os
from typing import Annotated

import typer

import rbmq

AddressOption = Annotated[
    str,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        envvar="RBMQ_ADDRESS",
        help="The broker, or several of a cluster, joined by commas.",
    ),
]
ConfigOption = Annotated[
    str | None,
    typer.Option(
        "--config", metavar="FILE", help="A TOML file. Default: the one ROCKETBUFS_CONFIG names."
    ),
]

ONE_TRY = 0
"""As a client's `timeout`. Whoever types a command wants to hear at once of no broker."""


def token() -> str | None:
    """It has no option, since every user of the machine can read a command line."""
    return os.environ.get("RBMQ_TOKEN") or None


def connect_admin(address: str, config: str | None) -> rbmq.Admin:
    return rbmq.Admin(address, config=config, token=token(), timeout=ONE_TRY)
