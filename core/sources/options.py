"""The options that say how input is read, and which typed rows are made of it. Most override one guess."""

import codecs
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from shardwright.base.options import FLAG, NAMES, TEXT, Kind, Options, choice, integer, option
from shardwright.base.passwords import without_password
from shardwright.errors import UsageError
from shardwright.sources.databases import sql
from shardwright.sources.registry import FORMATS
from shardwright.splits.options import SPLIT_NAME_RULE, is_split_name
from shardwright.storage.dated import Pattern, is_dated

_NAMED = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "bar": "|", "none": ""}
_SCHEMES = {"postgresql": "postgres"} | {name: name for name in ("postgres", "snowflake", "bigquery")}
Location = str | os.PathLike[str]
Inputs = Location | Sequence[Location] | Mapping[str, Location | Sequence[Location]]
GivenSchema = Location | Mapping[str, Any]
GivenFunction = str | Callable[[Any], Any]


def spell(character: str) -> str:
    """A separator as its flag takes it."""
    named = {"\t": "tab", " ": "space", "": "none"}
    return named.get(character, character if character.isprintable() else f"0x{ord(character):02x}")


def spelled(flag: str) -> str:
    """The separator that a flag's value stands for."""
    return _NAMED.get(flag.lower(), flag)


def is_server(location: str) -> bool:
    return "://" in location and location.partition("://")[0] in _SCHEMES


def _snapshot(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("expected a number, or the name of a tag or branch")
    return str(value)


def _character(pattern: str, expected: str) -> Kind:
    def parse(value: Any) -> str:
        text = spelled(str(value))
        if code := re.fullmatch(r"(?:0x|\\x|\\u00)([0-7][0-9a-fA-F])", text):
            text = chr(int(code[1], 16))
        if not (text.isascii() and re.fullmatch(pattern, text)):
            raise ValueError(f"expected {expected}")
        return text

    return Kind("str", "CHAR", parse, {"type": "string"})


def _encoding(value: Any) -> str:
    try:
        "a".encode(str(value))
    except LookupError:
        raise ValueError("expected the name of an encoding, such as utf-8, cp1251 or shift_jis") from None
    return codecs.lookup(str(value)).name.removesuffix("-sig")


def _comment(value: Any) -> str:
    if not isinstance(value, str) or not (value.isascii() and value.isprintable()):
        raise ValueError("expected some ASCII text, such as '#'")
    return value


def _positions(value: Any) -> tuple[int, ...]:
    positions = tuple(map(integer(0).parse, NAMES.parse(str(value) if isinstance(value, int) else value)))
    if len(set(positions)) < len(positions):
        raise ValueError("a column is listed twice")
    return positions


def _markers(value: Any) -> tuple[str, ...]:
    listed = value.split(",") if isinstance(value, str) else value
    listed = listed if isinstance(listed, list | tuple) else [listed]
    if not all(isinstance(marker, str | int | float) and not isinstance(marker, bool) for marker in listed):
        raise ValueError("expected a list of texts. In YAML, put null and the like in quotes")
    return tuple(str(marker).strip() for marker in listed)


_SEPARATOR = _character(r"[^\r\nA-Za-z0-9]", "one ASCII character such as ';', 'tab', or a code such as 0x02")


@dataclass(frozen=True, kw_only=True)
class _CsvOptions(Options):
    group = "CSV"

    delimiter: str | None = option(
        _SEPARATOR, None, "The character between CSV cells. Comma, semicolon, tab and bar are detected."
    )
    quote: str | None = option(
        _character(r"[\"'`~^|$%]?", "a quotation mark, or 'none'"),
        None,
        "The character around CSV cells, or 'none' where quotes are plain text. Detected by default.",
    )
    escape: str | None = option(
        _character(r"\\?|dump", "a backslash, 'dump' or 'none'"),
        None,
        "A backslash if that escapes quotes in CSV cells, 'dump' for all the escapes of a database dump, "
        "or 'none' where backslashes are plain text. Detected by default.",
    )
    trim: bool | None = option(
        FLAG, None, "Remove the spaces around CSV cells. By default, only in files that pad every cell."
    )
    skip_rows: int | None = option(
        integer(0), None, "The number of lines above the CSV header. Title rows are detected by default."
    )
    header: bool | None = option(
        FLAG, None, "Whether CSV files have a header row. By default they do, unless --columns is given."
    )
    header_rows: int | None = option(
        integer(1, 30),
        None,
        "The number of rows in the CSV header. Those under the names, such as units, are skipped. "
        "By default it is 1, and a row that looks like more of the header stops the job.",
    )
    columns: tuple[str, ...] = option(NAMES, (), "The column names of CSV files that have no header.")
    comment: str | None = option(
        Kind("str", "TEXT", _comment, {"type": "string"}),
        None,
        "Skip the CSV rows that start with this text.",
    )
    totals: str | None = option(
        choice("drop", "keep"),
        None,
        "What becomes of a first or last CSV row that holds its columns' sums. By default it stops the job.",
    )
    keep_blank_rows: bool = option(
        FLAG, False, "Keep CSV rows in which every cell is empty, as rows of missing values."
    )
    decimal: str | None = option(
        _character(r"[.,]", "'.' or ','"), None, "The decimal mark in CSV numbers. Detected by default."
    )
    thousands: str | None = option(
        _character(r"[., ']?", "'.', ',', an apostrophe, 'space' or 'none'"),
        None,
        "The thousands mark in CSV numbers, or 'none'. Detected by default.",
    )
    all_text: bool = option(FLAG, False, "Read every CSV column that the schema does not declare as text.")


@dataclass(frozen=True, kw_only=True)
class _RtpOptions(Options):
    group = "RTP"

    labels: tuple[str, ...] = option(NAMES, (), "The names of the RTP label columns, in order.")
    selected_columns: tuple[int, ...] = option(
        Kind("list of int", "I,J", _positions, {"type": ["string", "array", "integer"]}),
        (),
        "The positions, from 0, of the RTP labels and then of the packed feature column. "
        "By default the labels come first and the features last.",
    )
    fields: tuple[str, ...] = option(
        NAMES,
        (),
        "Every field of the packed RTP column, in order, where the schema keeps only some of them.",
    )
    column_separator: str = option(_SEPARATOR, ";", "The character between RTP columns.")
    feature_separator: str = option(_SEPARATOR, "\x02", "The character between RTP fields.")
    value_separator: str = option(
        _SEPARATOR, "\x03", "The character between the values of an RTP field, and after an rtp-kv key."
    )


# The formats that use each option, where not all do.
_USED_BY = {
    **{each.name: ("csv",) for each in fields(_CsvOptions)},
    **{each.name: ("rtp", "rtp-kv") for each in fields(_RtpOptions)},
    **dict.fromkeys(("selected_columns", "column_separator"), ("rtp",)),
    "encoding": ("csv", "jsonl", "text", "rtp", "rtp-kv"),
    "missing": ("csv", "rtp", "rtp-kv"),
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions(_RtpOptions, _CsvOptions):
    group = "Reading"

    snapshot: str | None = option(
        Kind("int or str", "ID", _snapshot, {"type": ["string", "integer"]}),
        None,
        "The version of a Delta table to read, or an Iceberg table's snapshot id, tag or branch. "
        "By default the newest.",
    )
    table: str | None = option(
        TEXT, None, "The table or view to read, where the input is a database.", "NAME"
    )
    query: str | None = option(TEXT, None, "A SELECT to read, where the input is a database.", "SQL")
    format: str | None = option(
        choice(*FORMATS),
        None,
        "The input format. By default each file's name and first bytes tell.",
    )
    limit: int | None = option(
        integer(1), None, "Read only the first so many rows of the input, or of each SPLIT=INPUT."
    )
    encoding: str | None = option(
        Kind("str", "NAME", _encoding, {"type": "string"}),
        None,
        "The encoding of text files. By default it is UTF-8, or what a byte order mark says.",
    )
    missing: tuple[str, ...] = option(
        Kind("list of str", "A,B", _markers, {"type": ["string", "array", "number"]}),
        (),
        "Cells that mean a missing value in any CSV or RTP column, such as NA,-999.",
    )

    def __post_init__(self) -> None:
        for first, second in (
            ("decimal", "thousands"),
            ("delimiter", "quote"),
            ("delimiter", "escape"),
            ("column_separator", "feature_separator"),
            ("feature_separator", "value_separator"),
        ):
            if (mark := getattr(self, first)) and mark == getattr(self, second):
                flags = f"--{first} and --{second}".replace("_", "-")
                raise UsageError(f"{flags} are both {spell(mark)!r}. Give them different characters.")
        if self.header is False and self.has_more_headers:
            raise UsageError("--header-rows needs a header. With --no-header, skip lines with --skip-rows.")

    def engine_of(self, location: str) -> str | None:
        """The kind of database, which names its module, its dialect and its extra. None for a file."""
        if is_server(location):
            return _SCHEMES[location.partition("://")[0]]
        is_named_so = location.lower().endswith((".sqlite", ".sqlite3", ".db")) and os.path.isfile(location)
        return "sqlite" if self.table or self.query or is_named_so else None

    def is_unordered(self, location: str) -> bool:
        return not (self.query and sql.is_ordered(self.query, str(self.engine_of(location))))

    @property
    def dated(self) -> list[str]:
        return [text for text in (self.table, self.query) if text and is_dated(text)]

    def for_span(self, location: str, span: int) -> dict[str, Any]:
        """The options that have placeholders, filled."""
        if self.query and self.dated:
            return {"query": sql.for_span(self.query, self.engine_of(location) or "sqlite", span)}
        return {"table": Pattern(self.dated[0]).fill(span)} if self.dated else {}

    @property
    def has_more_headers(self) -> bool:
        return self.header_rows not in (None, 1)

    def refuse_unused(self, formats: Collection[str]) -> None:
        """Stop if an option was given that none of these formats, those of a job's files, can use."""
        for name, value in self.changed().items():
            users = _USED_BY.get(name)
            if users and formats and not any(format in users for format in formats):
                flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
                fix = "Leave it out, or name the input's format with --format."
                if name in ("columns", "fields", "selected_columns"):
                    fix += " To keep only some columns, list them in a schema."
                raise UsageError(
                    f"{flag} is for {' or '.join(users)} files, but the input is read as "
                    f"{' and '.join(sorted(set(formats)))}. {fix}"
                )


def _inputs(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        if not all(is_split_name(str(split)) for split in value):
            raise ValueError(SPLIT_NAME_RULE)
        return tuple(f"{split}={each}" for split, inputs in value.items() for each in _inputs(inputs))
    return tuple(map(without_password, _locations(value)))


def _locations(value: Any) -> tuple[str, ...]:
    return tuple(map(TEXT.parse, value if isinstance(value, list | tuple) else [value]))


def _schema(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _function(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and ":" in value)):
        raise ValueError("expected MODULE:FUNCTION")
    return value


_FUNCTION = Kind("str or callable", "MODULE:FUNCTION", _function, {"type": "string"})
INPUTS = Kind("str, list or dict", "INPUT", _inputs, {"type": ["string", "array", "object"]})


@dataclass(frozen=True, kw_only=True)
class TableOptions(ReadOptions):
    group = "Reading"

    schema: GivenSchema | None = option(
        Kind("str or dict", "FILE", _schema, {"type": ["string", "object"]}),
        None,
        "A schema file. By default the schema is inferred from every row.",
    )
    map: GivenFunction | None = option(
        _FUNCTION, None, "A function from a row's dict to a dict, several or None."
    )
    map_batches: GivenFunction | None = option(
        _FUNCTION, None, "A function from an Arrow batch to an Arrow batch."
    )
    depends_on: tuple[str, ...] = option(
        Kind("str or list", "FILE", _locations, {"type": ["string", "array"]}, repeats=True),
        (),
        "Files or folders that a map or a step reads. A change to one makes the dataset out of date.",
    )
    file_root: tuple[str, ...] = option(
        NAMES, (), "Folders, besides the table's own, that image and file features may read.", "DIR[,DIR]"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.map and self.map_batches:
            raise UsageError("Give --map or --map-batches, not both.")
