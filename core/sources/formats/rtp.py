"""RTP files, as Alibaba's EasyRec reads them: label columns beside one packed column, or key-value pairs.

Where EasyRec would shift, cut or round a value in silence, the row is bad here.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import compress, islice
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import Notices, UsageError, counted, excerpt, suggest
from shardwright.schema.cells.parse import NUMBER_KINDS
from shardwright.sources.formats.text import chunks
from shardwright.sources.formats.text.chunks import Selection, TextLayout, TextSource
from shardwright.sources.formats.text.records import Grammar, arrange_pairs, records, split_column
from shardwright.sources.formats.text.stream import Head
from shardwright.sources.model import Chunk, Reading
from shardwright.sources.options import ReadOptions, spell
from shardwright.table import VARIABLE
from shardwright.table.arrays import present, to_mask
from shardwright.table.files import CellStyle, InputFile
from shardwright.table.rows import Fault, Faults, Rows, faults_at

_LINES_FOR_WIDTH = 11


class RtpSource(TextSource):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        options, columns = reading.options, (*reading.options.labels, *_fields(file, reading))
        head, grammar = Head(file, options.encoding), Grammar(options.column_separator, keep_blank=True)
        while True:
            lines = (record for record in records(head.data, grammar, head.final) if record.text)
            widths = [len(line.cells) for line in islice(lines, _LINES_FOR_WIDTH)]
            if widths or not head.grow():
                break
        least = max(*options.selected_columns, len(options.labels), 0) + 1
        width = mode(widths or [least])
        if len(selected := _selected(width, options)) != len(options.labels) + 1:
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
        guesses = (("selected_columns", ",".join(map(str, selected))),)
        layout = TextLayout(form=head.form, grammar=grammar, columns=columns, guesses=guesses)
        return layout.chunks(file, "rtp", reading)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        layout, options, width = chunk.layout, reading.options, chunk.layout.grammar.width
        *label_places, packed_place = _selected(width, options)
        names = layout.columns[len(options.labels) :]
        style = CellStyle(markers=False, separator=options.value_separator)
        labels = Selection(dict(zip(label_places, options.labels, strict=True)), style, reading)
        fields = Selection(dict(enumerate(names)), style, reading)
        for rows, table, widths in chunks.read_cell_batches(chunk, len(fields.names)):
            counts, packed = split_column(table, packed_place, options.feature_separator, len(names))
            faults = fields.add_to(rows, packed, layout, notices)
            faults |= labels.add_to(rows, table, layout, notices)
            faults = _apply_defaults(rows, reading) | faults
            for index, count in chunks.nonzero(counts).items():
                fix = "Check --labels and --feature-separator. List every field in the schema or in --fields."
                faults[index] = Fault(f"expected {counted(len(names), 'field')}", None, f"{count:,}", fix)
            for index, count in widths.items():
                reason = f"expected {counted(width, 'column')}, as in the file's first lines"
                fix = f"RTP has no quoting, so no value may hold {spell(options.column_separator)!r}."
                faults[index] = Fault(reason, None, f"{count:,}", fix)
            yield rows.reject(faults)


class RtpKeyValueSource(TextSource):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        columns = (*reading.options.labels, *_fields(file, reading))
        form = Head(file, reading.options.encoding).form
        return TextLayout(form=form, grammar=Grammar("\n"), columns=columns).chunks(file, "rtp-kv", reading)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        between, after_key = reading.options.feature_separator, reading.options.value_separator
        names, style = chunk.layout.columns, CellStyle(markers=False, separator=after_key)
        selection, keys = Selection(dict(enumerate(names)), style, reading), list(map(str.encode, names))
        features = {f.source: f for f in reading.declared.features} if reading.declared else {}
        for rows, lines, _ in chunks.read_cell_batches(chunk, len(names)):
            strays, table, seen = arrange_pairs(lines, keys, between, after_key)
            faults = selection.add_to(rows, table, chunk.layout, notices)
            if seen[-1]:
                notices.add("Some rtp-kv keys are not in the schema, and were left out.")
            for name in compress(names, seen):
                if (feature := features.get(name)) and rows.columns[name].type == pa.string():
                    # The values of a repeated key are a list, or else one string with commas.
                    joiner = (feature.separator or after_key) if feature.shape else ","
                    rows.columns[name] = pc.replace_substring(rows.columns[name], after_key, joiner)
            faults = _apply_defaults(rows, reading) | faults
            for index, place in chunks.nonzero(strays).items():
                text = str(lines.data[place - 1 :][:200], errors="replace")
                pair = excerpt(re.split(f"[\r\n{re.escape(between)}]", text)[0])
                fix = "Check --format, --feature-separator and --value-separator."
                faults[index] = Fault(f"expected a key, {spell(after_key)} and a value", None, pair, fix)
            yield rows.reject(faults)


def _selected(width: int, options: ReadOptions) -> tuple[int, ...]:
    """The labels' columns, then the packed one."""
    return options.selected_columns or (*range(len(options.labels)), width - 1)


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
            hint = suggest(label, sources, "columns")
            raise UsageError(f"--labels names {label!r}, which the schema lacks. {hint}")
    if reading.declared.drop and options.format != "rtp-kv":
        raise UsageError("The schema does not say where its dropped RTP fields lie. List all in --fields.")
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
            is_true = to_mask(pc.match_substring_regex(column, r"(?i)^\s*(t|true|1|1\.0|y|yes)\s*$"))
            misread = is_true & ~to_mask(pc.is_in(column, pa.array(["true", "True"])))
            fix = "Write true or True, or declare the field as int64."
            faults |= faults_at(column, misread, "EasyRec would read this as false", fix, name)
        if not column.null_count or feature.default is not None or feature.required:
            continue
        is_text = feature.shape == (VARIABLE,) or (not feature.shape and feature.type in ("string", "bytes"))
        is_number = not feature.shape and feature.type in (*NUMBER_KINDS, "bool")
        if is_number and name in rows.cells:
            rows.columns[name] = column.fill_null("0")
        elif is_text or is_number:  # Under its nulls, a converted column has empty texts or zeros already.
            buffers = [None, *column.buffers()[1:]]
            rows.columns[name] = pa.Array.from_buffers(column.type, len(column), buffers)
    return faults
