"""The report: one page that loads nothing and runs no script.

It is built as a tree, so that text from the data can never become markup.
"""

import base64
import io
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import resources
from itertools import compress, count, pairwise
from typing import Any
from xml.etree.ElementTree import Element, tostring

from shardwright.dataset import layout
from shardwright.dataset.folder import Folder, PinnedFile
from shardwright.dataset.manifest import Manifest
from shardwright.errors import counted, first_few, format_bytes
from shardwright.reading.dataset import Dataset
from shardwright.reading.decoding import plain_float
from shardwright.reading.metadata import Window, declared_types, summarize
from shardwright.report.statistics import APPROXIMATE, Distribution, FeatureStatistics, Statistics
from shardwright.report.wording import between, describe_step, format_share, format_value, visible
from shardwright.schema.model import Field
from shardwright.splits.info import BaseSplitInfo, first_records
from shardwright.storage import join
from shardwright.table import VARIABLE

Child = Element | str | None
Summary = dict[str, Any]  # What `summarize` gives, or a part of that.

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_RECORDS = 10
_ITEMS_OF_A_LIST = 6
_THUMBNAIL_PIXELS = 128
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_INPUTS_SHOWN = 5
_INPUT_LIST_BYTES = 64 << 10
_IN_ORDER = "# Adopted gzip files can be read only in order. Convert this dataset to shuffle it."
_COLOURS = 6
_MOST_BARS = 120


def render_page(dataset: Dataset, statistics: Statistics) -> str:
    splits = {expression: dataset.splits[expression] for expression in statistics.records}
    summary, folders = summarize(dataset), dataset._folders
    features, records = summary["features"], statistics.records
    anchors = {key: f"feature-{number}" for number, key in enumerate(features)}
    cards = (_feature_card(f, features[f.key], records, anchors[f.key]) for f in statistics.features)
    code = loading_code(dataset, next(iter(splits), "all"))
    snippets = (tag("div.card", tag("h3", framework), tag("pre", lines)) for framework, lines in code.items())
    sections = {
        "Splits": [_splits_card(splits, summary["records"])],
        "Schema": [_schema_card(summary, anchors)],
        "Features": [_features_lead(statistics), *cards],
        "Samples": [tag("div.card.samples", _sample_table(dataset, splits))],
        "Steps": [_steps_card(f.url, f.manifest) for f in folders if f.manifest and f.manifest.steps],
        "Rejects": [_rejects_card([folder.manifest for folder in folders if folder.manifest])],
        "Origin": [_origin_card(folder, len(folders) == 1) for folder in folders],
        "Loading": [tag("div.snippets", *snippets)],
    }
    sections = {title: cards for title, cards in sections.items() if cards}
    name = visible(summary["name"], 80)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: dataset report"),
        tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    links = tag("div", tag("b", name), *(tag("a", title, href=f"#{title.lower()}") for title in sections))
    parts = (tag("section", tag("h2", title), *each, id=title.lower()) for title, each in sections.items())
    footer = tag("footer", "Made by ", tag("code", "shardwright report"), ". It holds values from the data.")
    body = tag("body", tag("nav", links), _header(name, summary, dataset.window), tag("main", *parts), footer)
    return f"<!doctype html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _header(name: str, summary: Summary, window: Window | None) -> Element:
    origins = summary["folders"]
    folders = (visible(origin["folder"]) for origin in origins)
    place = f"{visible(window.pattern)} · {window}" if window else first_few(folders, 1)
    totals = {
        "Records": f"{summary['records']:,}",
        "Features": f"{len(summary['features']):,}",
        "Shards": f"{sum(len(split['shard_lengths']) for split in summary['splits'].values()):,}",
        "Size": format_bytes(summary["bytes"]),
        "Rejected rows": f"{sum(origin.get('rows', {}).get('rejected', 0) for origin in origins):,}",
    }
    tiles = (tag("div.card", tag("span.quiet", label), tag("b", total)) for label, total in totals.items())
    return tag("header", tag("h1", name), tag("p.quiet", place), tag("div.tiles", *tiles))


def _splits_card(splits: Mapping[str, BaseSplitInfo], total: int) -> Element:
    rows: list[list[Child]] = []
    for number, (name, info) in enumerate(splits.items()):
        lengths, records = info.shard_lengths, info.num_examples
        share = meter(min(1, records / (total or 1)), number, format_share(records, total))
        size = format_bytes(info.num_bytes) if info.num_bytes else ""
        in_a_shard = between(f"{min(lengths, default=0):,}", f"{max(lengths, default=0):,}")
        shards: list[Child] = [f"{len(lengths):,}", in_a_shard, shard_chart(lengths, number)]
        rows.append([split_label(name, number), f"{records:,}", share, size, *shards])
    header = ("Split", "Records", "Share", "Size", "Shards", "Records a shard", "Balance")
    return tag("div.card", table(header, rows, numeric=(1, 3, 4, 5)))


def _schema_card(summary: Summary, anchors: Mapping[str, str]) -> Element:
    entries = []
    for key, each in summary["features"].items():
        name, gaps = tag("span.value", visible(key), title=visible(key)), each["missing"]
        share = tag("span.gaps", f"{format_share(gaps, summary['records'])} missing") if gaps else None
        kind = tag("span.type", visible(each["type"]))
        entries.append(tag("a", name, share, kind, href=f"#{anchors[key]}"))
    return tag("div.card", tag("div.schema", *entries))


def _features_lead(statistics: Statistics) -> Element:
    differing = sum(bool(each.verdict) for each in statistics.features)
    verdict = f"{differing:,} features differ" if differing > 1 else f"{differing or 'No'} feature differs"
    order = f"{verdict} between the splits by more than chance. The greatest differences come first. "
    return tag("p.lead", order * (len(statistics.records) > 1), tag("span.quiet", APPROXIMATE))


def _feature_card(feature: FeatureStatistics, stored: Summary, records: dict[str, int], id: str) -> Element:
    kind = tag("span.type", visible(stored["type"]))
    verdict = tag("span.differs", visible(feature.verdict)) if feature.verdict else None
    title = tag("h3", tag("span.key", visible(feature.key)), kind, verdict)
    header: list[Child] = ["", *(split_label(name, number) for number, name in enumerate(feature.splits))]
    figures = table(header, feature.table(records), numeric=range(1, len(header)))
    charts = []
    if (values := feature.values) and values.values:
        charts.append(top_values_chart(values, feature.type))
    elif values and stored["dtype"] in ("string", "bytes"):
        charts.append(histogram_chart("Size of each value", values, format_bytes, whole=True))
    elif values:
        whole = stored["dtype"] == "int64"
        charts.append(histogram_chart("Values", values, partial(format_value, kind=feature.type), whole))
    if feature.lengths and stored["shape"] == [VARIABLE]:
        charts.append(histogram_chart("List length", feature.lengths, "{:,.0f}".format, whole=True))
    content = tag("div.charts", *charts or [tag("p.quiet", "There are no values to draw.")])
    wide = ".wide" * (len(feature.splits) > 3)
    return tag(f"article.card{wide}", title, tag("div.figures", figures), content, id=id)


def _sample_table(dataset: Dataset, splits: Mapping[str, BaseSplitInfo]) -> Element:
    fields, types = sorted(dataset.fields, key=lambda field: not field.is_image), declared_types(dataset)
    rows = [
        [split_label(name, number), *(_cell(row[f.key], f, types.get(f.key, f.dtype)) for f in fields)]
        for number, (name, info) in enumerate(splits.items())
        for row in dataset.rows(first_records(info, max(1, _RECORDS // len(splits))))
    ]
    are_numbers = (not (f.dtype in ("string", "bytes") or f.shape or f.names) for f in fields)
    return table(["split", *(visible(f.key, 60) for f in fields)], rows, compress(count(1), are_numbers))


def _cell(value: Any, field: Field, kind: str) -> Child:
    if value is None:
        return tag("span.quiet", "missing")
    if not field.shape:
        return _value(value, field, kind)
    items = (tag("span.item", _value(item, field, kind)) for item in value[:_ITEMS_OF_A_LIST])
    more = len(value) - _ITEMS_OF_A_LIST
    return tag("span", *items, tag("span.quiet", f"+{more:,}" if more > 0 else "" if value else "empty list"))


def _value(value: Any, field: Field, kind: str) -> Child:
    if isinstance(value, bytes):
        return _thumbnail(value) if field.is_image else visible(repr(value[:61]), 60)
    if isinstance(value, str):
        return visible(value, 60) or '""'
    if isinstance(value, float):
        return str(plain_float(value) if field.dtype == "float32" else value)
    if 0 <= value < len(field.names):
        return visible(field.names[value], 60)
    return str(value) if kind == "int64" else format_value(value, kind)


def _thumbnail(data: bytes) -> Element:
    try:
        from PIL import Image
    except ImportError:
        return tag("span.quiet", f"{format_bytes(len(data))}; thumbnails need Pillow")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
                about = f"{image.format}, {image.width} by {image.height}, {format_bytes(len(data))}"
                image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
                image.convert("RGBA").save(small := io.BytesIO(), "PNG")
    except Exception:  # Pillow's decoders raise many kinds.
        return tag("span.quiet", f"{format_bytes(len(data))}; cannot be shown")
    source = f"data:image/png;base64,{base64.b64encode(small.getvalue()).decode()}"
    return tag("img", src=source, alt=about, title=about)


def _rejects_card(manifests: Sequence[Manifest]) -> Element:
    reasons = sum((Counter(manifest.rejects_by_reason) for manifest in manifests), Counter[str]())
    if not reasons:
        text = "No row was rejected." if manifests else "TFDS keeps no such record."
        return tag("div.card", tag("p.quiet", text))
    read, total = sum(manifest.rows.read for manifest in manifests), reasons.total()
    rows: list[list[Child]] = [
        [tag("span.prose", visible(reason)), f"{n:,}", meter(n / total, 4, format_share(n, total))]
        for reason, n in reasons.most_common()
    ]
    share = f"Rejected: {format_share(total, read)} of the {counted(read, 'row')} read. Each is in "
    where = tag("p.quiet", share, tag("code", layout.REJECTS), ", with the place it came from.")
    return tag("div.card", table(("Reason", "Rows", "Share of the rejects"), rows, numeric=[1]), where)


def _steps_card(url: str, manifest: Manifest) -> Element:
    rows: list[list[Child]] = []
    for step in manifest.steps:
        remarks = (tag("div.quiet", visible(remark, 300)) for remark in step.remarks)
        what = tag("span.prose", tag("code", describe_step(step.name, step.settings, 300)), *remarks)
        rows.append([what, f"{step.rows_in:,}", f"{step.rows_out:,}"])
    counts = table(("Step", "Rows in", "Rows out"), rows, numeric=[1, 2])
    return tag("div.card", counts, tag("p.quiet", visible(url)))


def _origin_card(folder: Folder, is_open: bool) -> Element:
    facts, terms = _facts(folder, folder.manifest) if folder.manifest else {"Written by": ["TFDS"]}, []
    for name, lines in facts.items():
        if lines:
            terms += [tag("dt", name), tag("dd", *(tag("div", visible(line, 1000)) for line in lines))]
    size = tag("span.quiet", counted(folder.records, "record"))
    summary = tag("summary", tag("code", visible(folder.url)), size)
    return tag("details.card", summary, tag("dl", *terms), **({"open": ""} if is_open else {}))


def _facts(folder: Folder, manifest: Manifest) -> dict[str, list[str]]:
    rows = manifest.rows
    counts = {"read": rows.read, "added": rows.added, "written": rows.written}
    counts |= {"rejected": rows.rejected, "dropped": rows.dropped}
    options = {name: value for name, value in manifest.options.items() if value not in (None, [], {}, "")}
    options.pop("steps", None)  # They have a card of their own.
    options |= {name: json.dumps(v, ensure_ascii=False) for name, v in options.items() if type(v) is not str}
    return {
        "Written by": [f"{manifest.written_by}, format version {manifest.format_version}"],
        "Rows": [", ".join(f"{n:,} {what}" for what, n in counts.items() if n)],
        "Inputs": _inputs(folder),
        "Options": [f"{name.replace('_', '-')}: {value}" for name, value in options.items()],
        "Split hash": [manifest.split_hash] if manifest.split_hash else [],
        "Notices": manifest.notices,
    }


def _inputs(folder: Folder) -> list[str]:
    """The list may be missing, or too long to read."""
    lines: list[str] = []
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        entries = PinnedFile(folder, join(folder.url, layout.INPUTS)).read(0, _INPUT_LIST_BYTES).splitlines()
        for entry in map(json.loads, entries[:_INPUTS_SHOWN]):
            lines.append(f"{entry['file']} ({format_bytes(entry['bytes'])})")
        if len(entries) > _INPUTS_SHOWN:
            lines.append(f"and more, all listed in {layout.INPUTS}")
    return lines


def loading_code(dataset: Dataset, split: str) -> dict[str, str]:
    folders, fields = dataset._folders, dataset.fields
    loaded = repr(folders[0].url)
    builder = f"builder_from_directory({loaded})"
    if len(folders) > 1:
        loaded = "".join(["\n", *(f"    {folder.url!r},\n" for folder in folders)])
        builder = f"builder_from_directories([{loaded}])"
    if window := dataset.window:
        days = list(window.folders)
        choice = f"{'span' if days[0].isdigit() else 'date'}='{days[0]}..{days[-1]}'"
        loaded = f"{window.pattern!r}, {choice}{', allow_missing=True' if window.missing else ''}"
    texts = {field.dtype for field in fields} & {"string", "bytes"}
    buckets = ", hash_buckets=2**20" if texts == {"string"} else ""
    # Grain would stack lists of unequal length in vain, and cut the trailing zeros from bytes.
    stacks = not any(field.shape == (VARIABLE,) or field.dtype == "bytes" for field in fields)
    form, stack = ("", "") if stacks else (", form='rows'", ", batch_fn=list")
    start = f"import shardwright\n\ndataset = shardwright.load({loaded})\n"
    code = {
        "TensorFlow": f"{start}batches = dataset.tf_dataset({split!r}, batch_size=256)",
        "TFDS": f"import tensorflow_datasets as tfds\n\nbuilder = tfds.{builder}\n"
        f"records = builder.as_dataset(split={split!r})",
        "PyTorch": f"{start}shuffled = dataset.training_batches({split!r}, batch_size=256{buckets})\n"
        "batches = shuffled.torch_loader(num_workers=2)",
        "Grain": f"import grain\n{start}source = dataset.source({split!r}{form})\n"
        f"batches = grain.MapDataset.source(source).shuffle(seed=0).batch(256{stack})",
    }
    if any(folder.compression for folder in folders):
        code["TFDS"] = "# TFDS cannot read gzip shards. Convert without --compression to use it."
    if any(folder.is_adopted for folder in folders):
        code["TFDS"] = "# TFDS cannot open adopted files. Convert this dataset to use it."
    if any(folder.is_sequential for folder in folders):
        code["PyTorch"] = code["Grain"] = _IN_ORDER
    return code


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
