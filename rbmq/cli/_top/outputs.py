"""The three ways to show samples."""

import os
from collections.abc import Iterable

import msgspec
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live

from rbmq.cli._terminal import STDOUT, printable_json, write
from rbmq.cli._top.frame import frame
from rbmq.cli._top.samples import Sample

_PLAIN_WIDTH, _PLAIN_HEIGHT = 120, 100


def has_a_screen() -> bool:
    return os.isatty(STDOUT) and Console().is_interactive


def print_json(samples: Iterable[Sample]) -> None:
    for sample in samples:
        line = printable_json(msgspec.json.encode(sample._asdict()).decode())
        write(f"{line}\n".encode())


def print_frames(samples: Iterable[Sample]) -> None:
    for sample in samples:
        lines = [line.plain.rstrip() for line in frame(sample, _PLAIN_WIDTH, _PLAIN_HEIGHT)]
        write("\n".join([*lines, "", ""]).encode())


def show_live(first: Sample, samples: Iterable[Sample]) -> None:
    """If the samples come to an end, the last stays in view."""
    console, screen = Console(), _Screen(first)
    # A terminal that is not UTF-8 gets a question mark for what it cannot show.
    console.file.reconfigure(errors="replace")  # type: ignore[attr-defined]
    live = Live(screen, console=console, screen=True, auto_refresh=False)
    # A `with` would not restore the terminal after a Ctrl-C during the first frame.
    try:
        live.start(refresh=True)
        for screen.sample in samples:
            live.refresh()
    finally:
        live.stop()
    console.print(screen)


class _Screen:
    def __init__(self, sample: Sample) -> None:
        self.sample = sample

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return frame(self.sample, *options.size)
