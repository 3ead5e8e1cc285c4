"""One sample as lines that fit a screen."""

import itertools
from collections.abc import Iterator

from rich.text import Text

from rbmq.cli._terminal import printable
from rbmq.cli._top.figures import amount, size
from rbmq.cli._top.rates import Entry
from rbmq.cli._top.samples import Sample
from rbmq.cli._top.sections import ALARM, WARNING, Row, Section, sections_of

_FIGURE_WIDTH = 9
_NAME_WIDTHS = 15, 40


def frame(sample: Sample, width: int, height: int) -> list[Text]:
    title = f"rbmq top  {sample.time.astimezone():%H:%M:%S}  {sample.address}"
    if sample.stats is None:
        lines = [_text(title, "bold"), _text(f"{sample.error}; still trying", ALARM)]
    else:
        clients = (_counted(len(sample.stats[f"{x}s"]), x) for x in ("publisher", "subscriber"))
        lines = [_text(f"{title}  {', '.join(clients)}", "bold")]
        lines += _totals(sample.stats, sample.rates or {})
        if "cluster" in sample.stats:
            lines.append(_cluster(sample.stats["cluster"], (sample.rates or {}).get("cluster", {})))
        lines += _tables(sections_of(sample.stats, sample.rates), width, height - len(lines))
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines[:height]


def _totals(stats: Entry, rates: Entry) -> Iterator[Text]:
    for way, loss in [("in", "unmatched"), ("out", "dropped")]:
        messages, volume = f"messages_{way}", f"bytes_{way}"
        line = _text(
            f"{way:<4}{amount(rates.get(messages)):>6} msg/s {size(rates.get(volume)):>8}/s   "
            f"total {amount(stats[messages]):>5} {size(stats[volume]):>8}   "
        )
        lost = f"{loss} {amount(stats[loss])} ({amount(rates.get(loss))}/s)"
        yield line.append(lost, WARNING if rates.get(loss) else "")
    share = rates.get("blocked_share")
    blocked = f"publishers blocked {'-' if share is None else f'{share:.0%}'} of the time"
    line = Text().append(blocked, WARNING if share else "")
    if "memory" in stats:
        line.append(f"   memory {size(stats['memory'])} of {size(stats['max_memory'])}")
    if stats.get("expired"):
        line.append(f"   expired {amount(stats['expired'])}")
    if refused := [f"{why} {amount(count)}" for why, count in stats["refused"].items() if count]:
        line.append(f"   refused: {', '.join(refused)}")
    yield line


def _cluster(cluster: Entry, rates: Entry) -> Text:
    line = Text(
        f"to other brokers {amount(rates.get('messages_crossed'))} live msg/s, "
        f"{size(rates.get('bytes_fed'))}/s of copies"
    )
    return line if cluster["etcd_reachable"] else line.append("   etcd is unreachable", ALARM)


def _tables(sections: list[Section], width: int, height: int) -> Iterator[Text]:
    # A gap, headings, a row, and the count of the rest.
    has_gaps = height >= 4 * len(sections)
    room = height - len(sections) * (1 + has_gaps)
    for section, lines in zip(sections, _share(room, sections), strict=True):
        shown = lines if lines == section.total else max(0, lines - 1)
        if has_gaps:
            yield Text()
        heading = _line(Row(section.headings, section.style), width)
        heading.truncate(width, overflow="ellipsis", pad=True)
        yield heading
        yield from (_line(row, width) for row in itertools.islice(section.rows, shown))
        if shown < lines < section.total:
            yield Text(f"… and {section.total - shown:,} more", "dim")


def _share(room: int, sections: list[Section]) -> list[int]:
    """Deals lines out in turn, to the sections that have a use for more."""
    lines = [0] * len(sections)
    turns = (i for turn in range(room) for i, each in enumerate(sections) if turn < each.total)
    for index in itertools.islice(turns, max(0, room)):
        lines[index] += 1
    return lines


def _line(row: Row, width: int) -> Text:
    name, *figures, remark = row.cells
    least, most = _NAME_WIDTHS
    line = _text(name, row.style)
    line.truncate(min(max(least, width // 4 + 1), most), overflow="ellipsis", pad=True)
    line.append("".join(figure.rjust(_FIGURE_WIDTH) for figure in figures))
    return line.append(_text(f"  {remark}"))


def _text(words: str, style: str = "") -> Text:
    """Rich looks for no markup in a `Text`."""
    return Text(printable(words).replace("\t", r"\t"), style)


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
