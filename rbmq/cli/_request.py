"""`rbmq request`"""

import contextlib
import os
from typing import Annotated

import typer

import rbmq
from rbmq._wire.encoding import check_topic
from rbmq.cli._handling import TtlOption, UrgentOption
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rbmq.cli._terminal import STDOUT, printable_bytes, write
from rocketnet._core import DEFAULT_ADDRESS


def request(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="Such as prices.quote.")],
    message: Annotated[str, typer.Argument(metavar="MESSAGE", help="The payload.")],
    ttl: TtlOption = None,
    urgent: UrgentOption = False,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Send a request, and print the first reply.

    It exits with 1 at once if no subscriber matches, and after 10 seconds if none replies.
    """
    check_topic(topic)
    with rbmq.Publisher(
        address, config=config, token=token(), timeout=ONE_TRY, name=f"rbmq-request-{os.getpid()}"
    ) as publisher:
        reply = publisher.request(topic, os.fsencode(message), ttl=ttl, urgent=urgent).data
    with contextlib.suppress(BrokenPipeError):
        write((printable_bytes(reply) if os.isatty(STDOUT) else reply) + b"\n")
