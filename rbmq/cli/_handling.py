"""`--ttl` and `--urgent`."""

from typing import Annotated, TypeAlias, TypedDict

import typer

from rocketnet._core import quote, values


def _seconds(text: str) -> float:
    try:
        if (seconds := values.duration(text)) > 0:
            return seconds
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    raise typer.BadParameter(f"it has to be above 0, unlike {quote(text)}")


TtlOption: TypeAlias = Annotated[
    float | None,
    typer.Option(
        metavar="TIME",
        parser=_seconds,
        help="Such as 30s or 5m. Nobody is given a message once the broker has had it so long.",
    ),
]
UrgentOption: TypeAlias = Annotated[
    bool, typer.Option("--urgent", help="Overtake the waiting messages that are not urgent.")
]


class Handling(TypedDict):
    ttl: float | None
    urgent: bool
