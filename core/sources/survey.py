"""The two passes over an input file, whatever its format, and the schema that the first one finds."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright import storage
from shardwright.dataset.layout import MANIFEST
from shardwright.dataset.manifest import parse_manifest
from shardwright.errors import (
    DataError,
    Notices,
    ShardwrightError,
    StorageError,
    UsageError,
    count_files,
    counted,
    excerpt,
)
from shardwright.schema.conform.by_value import values_spelled, words_of
from shardwright.schema.conform.casts import cast_scalars, without_nan
from shardwright.schema.conform.rows import find_column
from shardwright.schema.infer.profile import Contents, Profile, profile_rows
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.schema.model import AUTO, EncodedBy, Encodings, Feature, Meaning, Schema
from shardwright.sources.formats.opening import open_decompressed
from shardwright.sources.memory import table_at
from shardwright.sources.model import Chunk, Reading, Source
from shardwright.sources.registry import FORMATS, format_by_name, source_named
from shardwright.steps.fitted.lineage import Lineage, check_split_rules, joined
from shardwright.storage.reads import Reads
from shardwright.table.arrays import Mask, decoded, present, to_mask, values_of
from shardwright.table.files import CellStyle, InputFile
from shardwright.table.rows import Rows, faults_at

# For each feature: the first file that describes a column so, and how many do.
Described = dict[Feature, tuple[str, int]]
_MEND_FOLDER = "Correct the one that is wrong, or rename the folder if it means something else."
_SHARD = re.compile(r"(.*?)(?:/Split-[^/]+)?/[^/]+tfrecord-\d{5,}-of-\d{5,}(?:\.gz)?")


@dataclass
class Findings:
    """What the survey learnt of one file, or of many."""

    profile: Profile = field(default_factory=Profile)
    notices: Notices = field(default_factory=Notices)
    # For each guess, as an option and its value: the first file that it was made for, and how many.
    guesses: dict[tuple[str, str], tuple[str, int]] = field(default_factory=dict)
    described: Described = field(default_factory=dict)
    footers: dict[int, bytes] = field(default_factory=dict)  # Exports' lineages, by the file's index.
    reads: Reads = field(default_factory=Reads)  # Those of a map.
    changed: frozenset[str] = frozenset()  # The plain columns of encoded rows that a map gave new numbers.
    marks: frozenset[tuple[str, str]] = frozenset()
    unknown: frozenset[str] = frozenset()  # The columns of unknown logical types, which the job leaves out.

    def merge(self, other: "Findings") -> "Findings":
        self.profile = self.profile.merge(other.profile)
        self.notices.merge(other.notices)
        self.reads.merge(other.reads)
        count_files(self.guesses, other.guesses)
        count_files(self.described, other.described)
        self.footers |= other.footers
        self.marks |= other.marks
        self.unknown |= other.unknown
        self.changed |= other.changed
        return self

    def decimal_mark(self, schema: Schema) -> str | None:
        """The one that the schema's numbers show, where they all agree."""
        numbers = {f.source.casefold() for f in schema.features if f.type in ("int64", "float32", "float64")}
        shown = {mark for name, mark in self.marks if name.casefold() in numbers}
        return shown.pop() if len(shown) == 1 else None

    def schema(self, declared: Schema | None) -> Schema:
        """Each feature as the user declares it, else as the files describe it, else as inferred."""
        declared = _with_described(declared, self.described, self.profile, self.notices)
        if declared is None or not declared.whole:
            return resolve_schema(declared, self.profile, self.notices)
        nested = {name.partition("/")[0] for name in self.profile.contents if "/" in name}
        nested -= {*declared.sources, *declared.drop, *(feature.name for feature in declared.features)}
        more = (Feature(name, "json") for name in declared.whole if declared.infer_others and name in nested)
        wider = replace(declared, features=(*declared.features, *dict.fromkeys(more)))
        return replace(resolve_schema(wider, self.profile, self.notices), whole=declared.whole)


def plan_file(file: InputFile, reading: Reading) -> list[Chunk]:
    with _source(file, _format_of(file, reading)) as source:
        return source.plan(file, reading)


def survey_chunk(chunk: Chunk, reading: Reading) -> Any:
    with _source(chunk.file, chunk.format) as source:
        return source.survey(chunk, reading)


def combine_surveys(surveys: Iterable[tuple[Chunk, Any]], reading: Reading) -> tuple[list[Chunk], Findings]:
    in_order = sorted(surveys, key=lambda survey: (survey[0].start, survey[0].end))
    file, format = in_order[0][0].file, in_order[0][0].format
    with _source(file, format) as source:
        surveyed = source.combine(in_order, reading)
    profile = surveyed.profile
    own = {name.casefold() for name in profile.contents}
    if added := tuple(pair for pair in file.partitions if pair[0].casefold() not in own):
        row = Rows({}, np.zeros(1, np.int64), file)
        profile = profile.merge(profile_rows(_with_partitions(row, added, reading)))
    found = Findings(profile, surveyed.notices, marks=surveyed.marks, unknown=in_order[0][0].unknown)
    found.guesses = dict.fromkeys({"format": format, **surveyed.guesses}.items(), (file.url, 1))
    found.described = dict.fromkeys(surveyed.features, (file.url, 1))
    found.footers = {file.index: surveyed.footer} if surveyed.footer else {}
    return surveyed.chunks, found


def read_chunk(chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
    count = 0
    with _source(chunk.file, chunk.format) as source:
        for rows in source.read(chunk, reading, notices):
            if reading.options.limit and count + rows.input_rows >= chunk.rows:
                yield _with_partitions(_first(rows, chunk.rows - count), chunk.file.partitions, reading)
                return
            count += rows.input_rows
            yield _with_partitions(rows, chunk.file.partitions, reading)
        if count != chunk.rows:
            problem = f"{count:,} rows were found in place of {chunk.rows:,}"
            raise DataError(f"{chunk.file.url} is damaged: {problem}. Copy or export it again.")


def _first(rows: Rows, count: int) -> Rows:
    """So many of the input's rows, good or bad."""
    last = np.sort([*rows.numbers, *(bad.row for bad in rows.rejected)])[:count].max(initial=-1)
    first = rows.take(slice(0, int(np.searchsorted(rows.numbers, last, "right"))))
    return replace(first, rejected=[bad for bad in rows.rejected if bad.row <= last])


def _format_of(file: InputFile, reading: Reading) -> str:
    """The format of the file's table, else the user's choice, else by its name or its first bytes."""
    if file.memory or file.database:
        return "memory" if file.memory else "database"
    if file.table:
        return file.table.snapshot.format
    if known := reading.options.format or format_by_name(storage.basename(file.url)):
        return known
    if file.url.lower().endswith((".yaml", ".yml")):
        raise UsageError(
            f"{file.url} is no table. A job file goes to `shardwright run`, and a schema after --schema."
        )
    with open_decompressed(file) as stream:
        head = stream.read(256)
    return next((name for name, each in FORMATS.items() if each.head and re.match(each.head, head)), "csv")


@contextmanager
def _source(file: InputFile, format: str) -> Iterator[Source]:
    """A file that changes under a reader fails in many ways, so name the true cause."""
    try:
        yield table_at(file.memory) if file.memory else file.database or source_named(format)
    except (ShardwrightError, OSError) as error:
        now = file if file.memory or file.database else storage.store_for(file.url).stat(file.url)
        if now is None or (now.size, now.version) != (file.size, file.version):
            what = f"{file.url} {'changed' if now else 'went missing'} during the run"
            raise DataError(f"{what}. Run again once nothing writes to it.") from error
        raise


def survey_first_rows(files: Iterable[InputFile], reading: Reading) -> tuple[list[Chunk], Findings]:
    """For --limit. Chunks are surveyed in turn, since each says whether the next is needed."""
    assert reading.options.limit is not None
    chunks, findings, left = [], Findings(), reading.options.limit
    findings.notices.add(f"This is a part of the input: --limit reads no more than {counted(left, 'row')}.")
    for file in sorted(files, key=lambda file: file.index):
        surveyed, found = _survey_file(file, reading, left)
        findings.merge(found)
        total = min(left, sum(chunk.rows for chunk in surveyed))
        chunks += [
            replace(chunk, rows=min(chunk.rows, total - chunk.first_row), file_rows=total)
            for chunk in surveyed
            if chunk.first_row < total
        ]
        if not (left := left - total):
            break
    return chunks, findings


def _survey_file(file: InputFile, reading: Reading, wanted: int) -> tuple[list[Chunk], Findings]:
    planned, surveys, rows = plan_file(file, reading), [], 0
    reading = replace(reading, most_rows=wanted)
    for chunk in planned:
        surveys.append((chunk, survey_chunk(chunk, reading)))
        rows += getattr(surveys[-1][1], "rows", chunk.rows)
        if rows >= wanted or chunk is planned[-1] or getattr(surveys[-1][1], "problem", False):
            # A guessed start may have been wrong, and then only combining gives the true count.
            chunks, findings = combine_surveys(surveys, reading)
            if (rows := sum(each.rows for each in chunks)) >= wanted:
                break
    return chunks, findings


def _with_described(
    declared: Schema | None, described: Described, profile: Profile, notices: Notices
) -> Schema | None:
    """The user's schema, with what files say of their own features in place of what it leaves open."""
    if not described or (declared and declared.is_complete):
        return declared
    schema = declared or Schema((), infer_others=True)
    left_open = {feature.source.casefold() for feature in schema.features if feature.type == AUTO}
    taken = {name.casefold() for feature in schema.features for name in (feature.name, *feature.sources)}
    dropped = tuple(f"{name.casefold()}/" for name in schema.drop)

    def is_other(feature: Feature) -> bool:
        names = [name.casefold() for name in (feature.name, *feature.sources)]
        return schema.infer_others and taken.isdisjoint(names) and not f"{names[1]}/".startswith(dropped)

    wanted = {f: seen for f, seen in described.items() if f.source.casefold() in left_open or is_other(f)}
    agreed = list(_agreed(wanted, profile, notices))
    by_source, own = {feature.source.casefold(): feature for feature in agreed}, []
    for feature in schema.features:
        if feature.type == AUTO and (said := by_source.get(feature.source.casefold())):
            feature = replace(feature, type=said.type, names=said.names, pad_value=said.pad_value)
            feature = replace(feature, shape=feature.shape or said.shape)
        own.append(feature)
    return replace(schema, features=(*own, *filter(is_other, agreed)))


def _agreed(described: Described, profile: Profile, notices: Notices) -> Iterator[Feature]:
    """The features on which all the files that have the column agree."""
    files = profile.files_by_name()
    by_name: dict[str, list[Feature]] = {}
    for feature in sorted(described, key=lambda feature: (described[feature], feature.name)):
        by_name.setdefault(feature.name, []).append(feature)
    for name, said in by_name.items():
        labels = [feature for feature in said if feature.names]
        if other := next((feature for feature in labels if feature.names != labels[0].names), None):
            raise DataError(
                f"{described[labels[0]][0]} and {described[other][0]} give {name!r} different classes. "
                "Declare it in a schema, as a label with all its `names`, or as string."
            )
        holders = max(files.get(source, 0).bit_count() for source in said[0].sources)
        if len(said) == 1 and described[said[0]][1] == holders:
            yield said[0]
        elif holders:
            lossy = [feature for feature in said if _is_harmed_by_inference(feature, profile)]
            shown = (lossy or said)[0]
            problem = f"{described[shown][0]} describes {name!r} as {shown.type}, but other files differ"
            if lossy:
                raise DataError(f"{problem}. Declare its type in a schema.")
            notices.add(f"{problem}, so it is inferred from its values. A schema can say otherwise.")


def _is_harmed_by_inference(said: Feature, profile: Profile) -> bool:
    """Inference could round a float64, or whole numbers among floats, and store a label's bare indices."""
    kinds = profile.contents.get(said.source, Contents()).kinds
    is_rounded = said.type == "float64" or (said.type == "int64" and "float32" in kinds)
    return is_rounded or bool(said.names and "int64" in kinds)


def inherit(schema: Schema, files: list[InputFile], seen: Findings, splits: bool) -> tuple[Schema, Lineage]:
    """With the encodings that shards and exports bring. `splits` says whether the job assigns its own."""
    found, footers = [*_of_shards(files)], seen.footers
    found += [(Lineage.from_footer(f.url, footers[f.index]), [f]) for f in files if f.index in footers]
    if not found:
        return schema, Lineage()
    # Of days whose vocabulary grew, the fit that holds the most is the one to keep.
    lineages = sorted((lineage for lineage, _ in found), key=lambda each: (each.is_encoded, _tokens(each)))
    known = sum(1 << file.index for _, own in found for file in own)
    urls, plain = {file.index: file.url for file in files}, []
    for name, holders in seen.profile.files_by_name().items() if any(e.is_encoded for e in lineages) else ():
        if others := holders & ~known:
            plain.append(Lineage(urls[others.bit_length() - 1], {name: ()}))
    names = {name.casefold(): name for each in lineages for name in each.columns}
    sources = {f.name: names.get(f.source.casefold(), f.source) for f in schema.features}
    lineage = joined([*plain, *lineages], "list the column under `drop` in a schema", {*sources.values()})
    if splits or not any(file.split for file in files):
        lineage = replace(lineage, split_rule=None)
    else:
        check_split_rules(lineages, "split them anew with --split")
    if not lineage.is_encoded:
        return schema, Lineage(split_rule=lineage.split_rule, chosen_by=lineage.chosen_by)
    encoded = (replace(f, encodings=lineage.columns.get(sources[f.name], ())) for f in schema.features)
    return replace(schema, features=tuple(encoded)), lineage


def past_map(
    given: Schema, made: Schema, lineage: Lineage, changed: frozenset[str]
) -> tuple[Schema, Lineage]:
    """What a map makes, with the encodings of the columns that it was given, which it may not change.

    A number under a new name, or in a plain column that it `changed`, may be computed from any of them.
    A split key may have changed too.
    """
    had = {f.name.casefold(): f.encodings for f in given.features if f.name not in changed}
    behind = tuple(each for chain in had.values() for each in chain)

    def encodings(feature: Feature) -> Encodings:
        is_computed = behind and feature.type in ("int64", "float32", "float64")
        return had.get(feature.source.casefold(), (*behind, EncodedBy("map")) if is_computed else ())

    features = tuple(replace(each, encodings=encodings(each)) for each in made.features)
    if not any(feature.encodings for feature in features):
        return made, Lineage(chosen_by=lineage.chosen_by)
    return replace(made, features=features), replace(lineage, split_rule=None)


def _of_shards(files: Iterable[InputFile]) -> Iterator[tuple[Lineage, list[InputFile]]]:
    """A shard that is named by itself still belongs to the dataset whose manifest lists it."""
    by_folder: dict[str, list[InputFile]] = {}
    for file in files:
        if shard := _SHARD.fullmatch(file.url):
            by_folder.setdefault(shard[1], []).append(file)
    for folder, own in by_folder.items():
        url, data = storage.join(folder, MANIFEST), None
        with suppress(*([] if own[0].table else [StorageError])):
            data = storage.read_or_none(url)
        if data is None:
            continue
        manifest = parse_manifest(data, url)
        splits = {
            storage.join(folder, s.file.path): each.name for each in manifest.splits for s in each.shards
        }
        if own := [file for file in own if file.url in splits]:
            read = {splits[file.url] for file in own}
            yield Lineage.of(folder, manifest).of_splits(read, splits.values()), own


def _tokens(lineage: Lineage) -> int:
    return sum(each.figures.get("size", 0) for chain in lineage.columns.values() for each in chain)


def _with_partitions(rows: Rows, partitions: Iterable[tuple[str, str | None]], reading: Reading) -> Rows:
    """With a column for each `key=value` folder. If the file has it too, a row that disagrees is bad."""
    for key, value in partitions:
        if (name := find_column(rows, key)) is None:
            column = pa.repeat(pa.scalar(value, pa.string()), len(rows))
            rows = replace(rows, columns=rows.columns | {key: column}, cells={**rows.cells, key: CellStyle()})
        elif not reading.unwanted([name]):
            column, reason = rows.columns[name], f"its folder says that it is {excerpt(value or 'missing')}"
            text, _ = cast_scalars(without_nan(column), Feature("", "string"), Notices())
            cells = pc.dictionary_encode(decoded(text), null_encoding="encode")
            agrees = _agrees(cells.dictionary, value)[values_of(cells.indices)]
            faults = faults_at(column, ~agrees, reason, _MEND_FOLDER)
            rows = rows.reject({row: replace(f, column=name) for row, f in faults.items()})
    return rows


def _agrees(text: pa.Array, value: str | None) -> Mask:
    """In any spelling. A time agrees with the day on which it falls."""
    ours, theirs = words_of(text), words_of(pa.array([value], pa.string()))
    if theirs.null_count:
        return ~present(ours)
    agrees = to_mask(pc.equal(pc.utf8_lower(ours), pc.utf8_lower(theirs)[0]))
    times = (Meaning(type, first) for type in ("timestamp", "date") for first in (True, False))
    for meaning in (Meaning("int64"), Meaning("float64"), *times):
        if agrees.all():
            break
        if (wanted := values_spelled(theirs, meaning)[0]).null_count:
            continue
        if meaning.type == "date":
            found = values_spelled(ours, Meaning("timestamp", meaning.day_first))[0].cast(pa.date32())
        else:
            found = values_spelled(ours, meaning)[0]
        agrees = agrees | to_mask(pc.equal(found, wanted[0]))
    return agrees
