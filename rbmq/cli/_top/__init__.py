"""`rbmq top`"""

import contextlib
import itertools
import logging
from typing import Annotated

import typer

from rbmq.cli._options import AddressOption, ConfigOption, token
from rbmq.cli._top.samples import Sampler
from rocketnet._core import DEFAULT_ADDRESS, values


def top(
    json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object for each interval.")
    ] = False,
    interval: Annotated[
        str, typer.Option(metavar="DURATION", help="Between two looks: 0.5, 500ms, 10s.")
    ] = "1s",
    count: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Exit after this many intervals.")
    ] = None,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Show live rates, backlog, and who holds whom back."""
    try:
        seconds = values.duration(values.within(values.duration, "10ms", "1d")(interval))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--interval") from None
    # The frames say when the broker is away. A warning would be written across them.
    logging.getLogger("rbmq").setLevel(logging.ERROR)
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        # The other subcommands start faster without rich.
        from rbmq.cli._top import outputs

        with contextlib.closing(Sampler(address, config, token())) as sampler:
            first = sampler.take()
            samples = itertools.islice(sampler.every(seconds), count)
            if json:
                outputs.print_json(samples)
            elif outputs.has_a_screen():
                outputs.show_live(first, samples)
            else:
                outputs.print_frames(samples)
