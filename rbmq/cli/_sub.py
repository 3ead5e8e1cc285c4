"""`rbmq sub`"""

import os
from typing import Annotated

import typer

import rbmq
from rbmq._wire.protocol import OnSlow
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rbmq.cli._places import advice_as_typed, parse_place, parse_start
from rbmq.cli._printer import JSON, LINES, RAW, Printer
from rbmq.cli._signals import on_stop
from rbmq.cli._terminal import say
from rocketnet._core import DEFAULT_ADDRESS


def sub(
    patterns: Annotated[
        list[str],
        typer.Argument(
            metavar="PATTERN",
            help="A topic, where * is any one token and a final > is the rest. "
            "Quote it for the shell: 'flights.>'.",
        ),
    ],
    count: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Exit after N messages.")
    ] = None,
    json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print topic, data and headers as a JSON object; "
            "with --log, also offset and timestamp, and shard if it has several.",
        ),
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Print the payloads with no line feed after each.")
    ] = False,
    group: Annotated[
        str | None,
        typer.Option(metavar="G", help="Share the messages with the other members of this group."),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(
            metavar="W",
            help="A SQL condition on headers, such as \"carrier = 'UA' AND delay > 60\".",
        ),
    ] = None,
    on_slow: Annotated[
        OnSlow | None,
        typer.Option(
            case_sensitive=False,
            help="When it falls behind: hold the publishers back, skip new messages or old ones, "
            "or exit with 1. Default: block, or drop if the config turns flow_control off.",
        ),
    ] = None,
    log: Annotated[
        str | None,
        typer.Option(metavar="L", help="Read this log, and then what is appended to it."),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            metavar="S",
            help="Where in the log: earliest, latest, an offset, a time with its zone, such as "
            "2026-01-31T09:00Z, or offsets by shard, such as 0=1500,1=1320. "
            "Default: latest, or earliest with --end.",
        ),
    ] = None,
    end: Annotated[
        str | None,
        typer.Option(
            metavar="E",
            help="Exit before this place in the log: "
            "latest, an offset, a time, or offsets by shard.",
        ),
    ] = None,
    consumer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Commit what has been written out under this name, and resume there next time.",
        ),
    ] = None,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Print the messages that match, one per line.

    Once it says "subscribed" on stderr, every later message reaches it. If the broker goes away,
    it waits for it. If it misses messages meanwhile, it says so, and exits with 1 in the end.
    """
    for option, value in {"--start": start, "--end": end, "--consumer": consumer}.items():
        if log is None and value is not None:
            raise typer.BadParameter("it is for the reader of a log; add --log", param_hint=option)
    if json and raw:
        raise typer.BadParameter("give --json or --raw, not both", param_hint="--raw")
    if log is not None and on_slow is not None:
        raise typer.BadParameter(
            "the reader of a log holds nobody back and misses nothing; leave it out",
            param_hint="--on-slow",
        )
    form = JSON if json else RAW if raw else LINES
    printer = Printer(
        form,
        count,
        has_end=end is not None,
        in_group=group is not None,
        commits=consumer is not None,
    )
    name = f"rbmq-sub-{os.getpid()}"
    with (
        advice_as_typed(),
        rbmq.Subscriber(
            address,
            *patterns,
            group=group,
            where=where,
            on_slow=on_slow,
            log=log,
            start=None if start is None else parse_start(start, "--start"),
            end=None if end is None else parse_place(end, "--end", "latest"),
            consumer=consumer,
            # Without it, the reader of a log fails at a gap.
            on_gap=printer.note_gap if log is None else None,
            config=config,
            token=token(),
            timeout=ONE_TRY,
            name=name,
        ) as subscriber,
    ):
        on_stop(lambda: printer.stop(subscriber, patterns if log is None else None))
        say("subscribed")
        printer.run(subscriber)
