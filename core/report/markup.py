"""Tables and charts, built as a tree so that text from the data can never become markup."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from xml.etree.ElementTree import Element

from shardwright.report.distributions import Distribution
from shardwright.report.wording import format_share, format_value, visible

Child = Element | str | None
_COLOURS = 6
_MOST_BARS = 120


def tag(name: str, /, *children: Child, **attributes: str) -> Element:
    """`name` may carry classes, as in "td.number"."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): value for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def table(header: Sequence[Child], rows: Iterable[Sequence[Child]], numeric: Iterable[int] = ()) -> Element:
    """Columns at the `numeric` indices align right. A wide table scrolls."""
    right = set(numeric)

    def row(name: str, cells: Sequence[Child]) -> Element:
        return tag("tr", *(tag(name + ".number" * (i in right), cell) for i, cell in enumerate(cells)))

    head = tag("thead", row("th", header)) if header else None
    return tag("div.scroll", tag("table", head, tag("tbody", *(row("td", cells) for cells in rows))))


def split_label(name: str, number: int) -> Element:
    return tag(f"span.split.{_colour(number)}", visible(name, 40))


def meter(share: float, number: int, text: str) -> Element:
    bar = tag("i", style=f"width:{share:.1%}") if share else None
    return tag(f"span.meter.{_colour(number)}", tag("span.track", bar), tag("span.figure", text))


def shard_chart(lengths: Sequence[int], number: int) -> Element:
    """Beyond a point one bar stands for several shards, and shows the smallest."""
    step, tallest = -(-len(lengths) // _MOST_BARS) or 1, max(lengths, default=0) or 1
    bars = []
    for first in range(0, len(lengths), step):
        group = lengths[first : first + step]
        last = first + len(group) - 1
        which = f"shards {first} to {last}: at least" if last > first else f"shard {first}:"
        bars.append(_bar(min(group) / tallest, number, f"{which} {min(group):,} records"))
    return tag("div.shards", *bars)


def histogram_chart(title: str, histogram: Distribution, show: Callable[..., str], whole: bool) -> Element:
    """Each bin holds a bar for each split, as a share of that split's values."""
    shares = {split: histogram.shares(split) for split in histogram.counts}
    tallest = max(map(max, shares.values())) or 1
    about = "≈ " * histogram.approximate
    bins, names = [], []
    for at, (low, high) in enumerate(pairwise(histogram.edges)):
        names.append((show(low), show(max(low, high - whole))))
        label = " to ".join(dict.fromkeys(names[-1]))
        lines = (f"{visible(split, 40)}: {about}{format_share(each[at])}" for split, each in shares.items())
        bars = (_bar(each[at] / tallest, number) for number, each in enumerate(shares.values()))
        bins.append(tag("div.bin", *bars, title="\n".join([label, *lines])))
    if len(bins) <= 8 and all(low == high for low, high in names):
        axis = tag("div.axis.each", *(tag("span", low) for low, _ in names))
    else:
        middle = len(bins) // 2
        inner = tag("span.middle", names[middle][0], style=f"left:{middle / len(bins):.1%}")
        axis = tag("div.axis", tag("span", names[0][0]), inner if middle else None, tag("span", names[-1][1]))
    notes = ["log scale" * histogram.logarithmic, "≈ from a sample" * histogram.approximate]
    peak = tag("span.peak", format_share(tallest))
    return _figure(title, notes, tag("div.plot", peak, *bins, role="img", aria_label=title), axis)


def top_values_chart(top: Distribution, kind: str) -> Element:
    shares = [top.shares(split) for split in top.counts]
    tallest = max(max(each[:-1]) for each in shares) or 1
    listed = list(enumerate(top.values))
    if all(isinstance(value, int) for value in top.values):
        listed.sort(key=lambda item: item[1])
    rows: list[list[Child]] = []
    for at, value in listed:
        bars = (meter(each[at] / tallest, n, format_share(each[at])) for n, each in enumerate(shares))
        rows.append([tag("span.value", text := format_value(value, kind), title=text), *bars])
    if any(each[-1] for each in shares):
        rest = (meter(0, number, format_share(each[-1])) for number, each in enumerate(shares))
        rows.append([tag("span.quiet", "all others"), *rest])
    notes = ["≈ rare and very long values are not all counted" * top.approximate]
    title = "Top values" if len(rows) > len(listed) else "Values"
    return _figure(title, notes, tag("div.top", table((), rows)))


def _figure(title: str, notes: list[str], *content: Element) -> Element:
    caption = tag("figcaption", title, tag("span.quiet", " · ".join(filter(None, notes))))
    return tag("figure", caption, *content)


def _bar(share: float, number: int, title: str = "") -> Element:
    height = f"height:{max(share, 0.015) if share else 0:.1%}"
    return tag(f"i.{_colour(number)}", style=height, **({"title": title} if title else {}))


def _colour(number: int) -> str:
    return f"c{number % _COLOURS}"
