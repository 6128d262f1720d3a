"""RTP files, as Alibaba's EasyRec reads them: label columns beside one packed column, or key-value pairs.

Where EasyRec would shift, cut or round a value in silence, the row is bad here.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.base.units import counted
from shardwright.errors import UsageError, excerpt, suggest
from shardwright.schema.cells.parse import NUMBER_KINDS
from shardwright.schema.cells.profile import ALL_TEXT
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.text import chunks as text_chunks
from shardwright.sources.formats.text.chunks import TextLayout, TextSurvey
from shardwright.sources.formats.text.columns import Selection
from shardwright.sources.formats.text.records import Grammar, arrange_pairs, records, split_column
from shardwright.sources.formats.text.stream import Head
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.sources.options import spell
from shardwright.table import VARIABLE
from shardwright.table.arrays import present, to_mask, without
from shardwright.table.cell_style import CellStyle
from shardwright.table.files import InputFile
from shardwright.table.rows import Fault, Faults, Rows

_LINES_FOR_WIDTH = 11
_JOINER = ","  # Of the values of a repeated key, in a feature that is one string.


@dataclass(frozen=True, kw_only=True)
class RtpLayout(TextLayout):
    fields: tuple[str, ...]
    selected: tuple[int, ...] = ()  # The labels' columns, then the packed one.


class _LineSource(Source):
    def survey(self, chunk: Chunk, reading: Reading) -> TextSurvey:
        return text_chunks.survey_text(chunk, reading)

    def combine(self, surveys: Sequence[tuple[Chunk, TextSurvey]], reading: Reading) -> SurveyedFile:
        file = surveys[0][0].file
        chunks, whole = text_chunks.join_surveys(surveys, reading)
        layout: RtpLayout = text_chunks.settled_layout(file, surveys[0][0].layout, whole)
        # In EasyRec a field is a string unless it is declared otherwise.
        columns = dict.fromkeys((*reading.options.labels, *layout.fields), ALL_TEXT)
        guesses = {"encoding": layout.form.encoding}
        if layout.selected:
            guesses["selected_columns"] = ",".join(map(str, layout.selected))
        return SurveyedFile(
            text_chunks.with_layout(chunks, layout), Profile.of_columns(file, columns), guesses=guesses
        )


class RtpSource(_LineSource):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        options, fields = reading.options, _fields(file, reading)
        head, grammar = Head(file, options.encoding), Grammar(options.column_separator)
        while True:
            lines = (record.cells for record in records(head.data, grammar, head.final))
            widths = [
                len(cells) for cells in islice(filter(lambda cells: cells != [b""], lines), _LINES_FOR_WIDTH)
            ]
            if widths or not head.grow():
                break
        least = max(*options.selected_columns, len(options.labels), 0) + 1
        width = Counter(widths).most_common(1)[0][0] if widths else least
        selected = options.selected_columns or (*range(len(options.labels)), width - 1)
        if len(selected) != len(options.labels) + 1:
            raise UsageError(
                f"--selected-columns lists {counted(len(selected), 'column')}, but needs "
                f"{len(options.labels) + 1}: one for each name in --labels, then the packed feature column."
            )
        if width < least:
            raise UsageError(
                f"{file.url}: the lines have {counted(width, 'column')} parted by "
                f"{spell(grammar.delimiter)!r}, but at least {least} are needed. "
                "Check --column-separator, --labels and --selected-columns."
            )
        grammar = grammar._replace(keep_blank=width > 1, fewest=width, width=width)
        layout = RtpLayout(form=head.form, grammar=grammar, fields=fields, selected=selected)
        return text_chunks.plan_chunks(file, "rtp", layout, reading)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        layout: RtpLayout = chunk.layout
        options = reading.options
        style = CellStyle(markers=False, separator=options.value_separator)
        labels = Selection(dict(zip(layout.selected[:-1], options.labels, strict=True)), reading)
        fields = Selection(dict(enumerate(layout.fields)), reading)
        wrong_width = f"expected {counted(layout.grammar.width, 'column')}, as in the file's first lines"
        for rows, table, widths in text_chunks.read_cell_batches(chunk, reading, len(fields.places)):
            counts, packed = split_column(
                table, layout.selected[-1], options.feature_separator, len(layout.fields)
            )
            faults = fields.add_to(rows, packed, style, notices) | labels.add_to(rows, table, style, notices)
            faults |= text_chunks.encoding_faults(rows.columns, layout)
            faults = _apply_defaults(rows, reading) | faults
            for index in np.flatnonzero(counts).tolist():
                fix = (
                    "Check --labels and --feature-separator. The schema, or --fields, must list every field."
                )
                faults[index] = Fault(
                    f"expected {counted(len(layout.fields), 'field')}", None, f"{counts[index]:,}", fix
                )
            for index in np.flatnonzero(widths).tolist():
                fix = f"RTP has no quoting, so no value may hold {spell(options.column_separator)!r}."
                faults[index] = Fault(wrong_width, None, f"{widths[index]:,}", fix)
            yield rows.reject(faults)


class RtpKeyValueSource(_LineSource):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        fields, head = _fields(file, reading), Head(file, reading.options.encoding)
        layout = RtpLayout(form=head.form, grammar=Grammar("\n"), fields=fields)
        return text_chunks.plan_chunks(file, "rtp-kv", layout, reading)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        layout: RtpLayout = chunk.layout
        options = reading.options
        style = CellStyle(markers=False, separator=options.value_separator)
        names = [*options.labels, *layout.fields]
        selection = Selection(dict(enumerate(names)), reading)
        keys = [name.encode() for name in names]
        features = {f.source: f for f in reading.declared.features} if reading.declared else {}
        for rows, lines, _ in text_chunks.read_cell_batches(chunk, reading, len(names)):
            strays, table, seen = arrange_pairs(
                lines, keys, options.feature_separator, options.value_separator
            )
            faults = selection.add_to(rows, table, style, notices)
            faults |= text_chunks.encoding_faults(rows.columns, layout)
            if seen[-1]:
                notices.add("Some rtp-kv keys are not in the schema, and were left out.")
            for name in compress(names, seen):
                if (feature := features.get(name)) and rows.columns[name].type == pa.string():
                    joiner = (feature.separator or options.value_separator) if feature.shape else _JOINER
                    rows.columns[name] = pc.replace_substring(
                        rows.columns[name], options.value_separator, joiner
                    )
            faults = _apply_defaults(rows, reading) | faults
            for index in np.flatnonzero(strays).tolist():
                pair = re.split(b"[\r\n]", bytes(lines.data[strays[index] - 1 :][:200]))[0].decode(
                    errors="replace"
                )
                reason = f"expected a key, {spell(options.value_separator)} and a value"
                fix = "Check --format, --feature-separator and --value-separator."
                faults[index] = Fault(reason, None, excerpt(pair.split(options.feature_separator)[0]), fix)
            yield rows.reject(faults)


def _fields(file: InputFile, reading: Reading) -> tuple[str, ...]:
    """The names of the fields, in the order of the packed column."""
    options = reading.options
    if options.fields:
        names = [*options.labels, *options.fields]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise UsageError(f"{twice[0]!r} is listed twice in --labels and --fields.")
        return options.fields
    if reading.declared is None:
        raise UsageError("RTP files do not name their fields. List them, with their types, in --schema FILE.")
    sources = dict.fromkeys(feature.source for feature in reading.declared.features)
    for label in options.labels:
        if label not in sources:
            raise UsageError(
                f"--labels names {label!r}, which the schema lacks. {suggest(label, sources, 'columns')}"
            )
    if reading.declared.drop and options.format != "rtp-kv":
        raise UsageError(
            "The schema does not say where its dropped RTP fields lie. List every field in --fields."
        )
    others = {*options.labels, *(key for key, _ in file.partitions)}
    if not (fields := tuple(name for name in (*sources, *reading.declared.drop) if name not in others)):
        raise UsageError("The schema has only labels. Add the RTP fields to it, or list them in --fields.")
    return fields


def _apply_defaults(rows: Rows, reading: Reading) -> Faults:
    """Give empty fields EasyRec's defaults unless the schema has others, and find what it would misread."""
    faults: Faults = {}
    for name in rows.columns.keys() & reading.options.labels:
        fault = Fault("the label is empty", name, fix="Give the line a label, or remove it.")
        faults |= dict.fromkeys(np.flatnonzero(~present(rows.columns[name])).tolist(), fault)
    for feature in reading.declared.features if reading.declared else ():
        name = feature.source
        if (column := rows.columns.get(name)) is None or name in reading.options.labels:
            continue
        if feature.type == "bool" and not feature.shape:
            unclear = without(
                column, ~to_mask(pc.match_substring_regex(column, r"(?i)^\s*(t|true|1|1\.0|y|yes)\s*$"))
            )
            for index in np.flatnonzero(
                to_mask(pc.and_(pc.not_equal(unclear, "true"), pc.not_equal(unclear, "True")))
            ):
                fix = "Write true or True, or declare the field as int64."
                faults[int(index)] = Fault(
                    "EasyRec would read this as false", name, excerpt(column[index].as_py()), fix
                )
        if not column.null_count or feature.default is not None or feature.required:
            continue
        is_text = feature.shape == (VARIABLE,) or (not feature.shape and feature.type in ("string", "bytes"))
        is_number = not feature.shape and feature.type in (*NUMBER_KINDS, "bool")
        if is_number and name in rows.cells:
            rows.columns[name] = column.fill_null("0")
        elif is_text or is_number:  # Under its nulls, a converted column has empty texts or zeros already.
            rows.columns[name] = pa.Array.from_buffers(
                column.type, len(column), [None, *column.buffers()[1:]]
            )
    return faults
