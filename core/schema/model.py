"""What a schema says: each feature's type and shape, and the Example keys that hold it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from shardwright.table import VARIABLE, json_column

TYPES = (
    *("int64", "float32", "float64", "bool", "string", "bytes"),
    *("timestamp", "date", "time", "duration", "label", "json"),
    *("image", "file", "boxes"),
)
AUTO = "auto"  # In place of a type that is still to be inferred.
TEMPORAL = ("timestamp", "date", "time", "duration")
FETCHED = ("image", "file")
BOX_SIDES = ("xmin", "ymin", "xmax", "ymax")

_STORED_AS = {**dict.fromkeys(("bool", "label", *TEMPORAL), "int64"), "file": "bytes", "json": "string"}


@dataclass(frozen=True)
class Field:
    """One key of an Example.

    `dtype` is int64, float32, string, bytes, or float64, which is one bytes value of little-endian
    doubles. `shape` is `()` for a scalar, `(-1,)` for a list and `(k,)` for a list of fixed length.
    """

    key: str
    dtype: str
    shape: tuple[int, ...] = ()
    names: tuple[str, ...] = ()  # Of the classes, where the values are labels.
    is_image: bool = False

    @property
    def kind(self) -> str:
        """The list that holds it in a Feature message: int64, float or bytes."""
        return {"int64": "int64", "float32": "float"}.get(self.dtype, "bytes")


class EncodedBy(msgspec.Struct, frozen=True, omit_defaults=True):
    """One step on a column's way from raw values to those that are stored."""

    step: str
    # Equal where two steps do the same. It is empty for a step that only computes from encoded values.
    digest: str = ""
    figures: dict[str, Any] = {}  # As a fit has them. Their `file` is a vocabulary or a tokenizer.
    column: str = ""  # For a fitted step, the name under which it fitted the column.
    # These two are never stored.
    number: int | None = None  # While the digest waits for a fit of this job: the place of its step.
    content: Any = None  # Where the file is found, for a column that comes from a dataset.


Encodings = tuple[EncodedBy, ...]


@dataclass(frozen=True)
class Meaning:
    """What the input says of a column beyond the type that stores it. Steps and the server go by it."""

    # Of text, what it spells: a temporal type, int64, float64, category, or string if it is just text.
    # Of other columns, what they came as: decimal, float32, timestamp or uuid.
    type: str
    day_first: bool | None = None  # Of dates such as 01/02/2026. With None, each must show it itself.
    is_zoned: bool = False
    has_nanoseconds: bool = False  # Whether some text has digits finer than a microsecond.
    scale: int = 0  # Of decimals.
    order: tuple[str, ...] = ()  # Of categories.
    stray: str | None = None  # A cell that keeps a column of numbers text.
    problem: str | None = None  # Why it has no order, as the rest of a sentence that starts with its name.


UUID = Meaning("uuid")  # Of 16 bytes, for which a UUID's text may stand.


@dataclass(frozen=True)
class Feature:
    """One entry of a schema: a name, a type and a shape, and how its column is read."""

    name: str
    type: str
    shape: tuple[int, ...] = ()  # Two or more dimensions make a ragged feature.
    column: str | None = None  # Where it comes from, if not from the column of its own name.
    default: Any = None
    required: bool = False
    separator: str | None = None  # Between the values of a text cell. Without one, lists are JSON-style.
    weight_separator: str | None = None  # Between a value and its weight.
    format: str | None = None  # Of a date, time or timestamp in text, as for strptime; or of boxes.
    names: tuple[str, ...] = ()  # Of a label's classes.
    item_default: Any = None  # In place of a null inside a list.
    drop_null_items: bool = False
    parallel_to: str | None = None  # The feature whose list is as long as this one's.
    source_id: str | None = None  # The column that identifies an image.
    columns: tuple[str, ...] = ()  # Of boxes that have a column for each of their four numbers.
    pixels: str | None = None  # What becomes of boxes that are given in pixels: keep or normalize.
    pad_value: int | None = None  # What readers fill its padding and its gaps with.
    drawn_on: str | None = None  # Of boxes on an image with an Exif orientation: upright or stored.
    # Of a TFDS tensor whose stored values are not its own, such as "zlib-encoded float32".
    logical_type: str | None = field(default=None, compare=False, repr=False)
    # Whether its type was inferred, so that nobody agreed to lose a time's nanoseconds.
    is_exact: bool = field(default=False, compare=False, repr=False)
    meaning: Meaning | None = field(default=None, compare=False)  # No schema file has it.
    # What its values stand for, in the order of the steps. A manifest stores this beside the schema.
    encodings: Encodings = field(default=(), compare=False, repr=False)

    @property
    def source(self) -> str:
        return self.name if self.column is None else self.column

    @property
    def sources(self) -> tuple[str, ...]:
        """Every column that it may be read from."""
        if self.type in FETCHED:
            own = (self.source, f"{self.source}/bytes", f"{self.source}/path")
            return own if self.source_id is None else (*own, self.source_id)
        if self.weight_separator is not None:
            return (self.source, f"{self.source}/key", f"{self.source}/value")
        if self.type == "json":
            return (self.source, json_column(self.source))
        return self.columns or (self.source,)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is a scalar that asks nothing of its column but the right type."""
        return not self.shape and self.default is None and not self.required

    def fields(self) -> list[Field]:
        name = self.name
        if self.type == "image":
            return [
                Field(f"{name}/encoded", "bytes", is_image=True),
                Field(f"{name}/format", "string"),
                *(Field(f"{name}/{size}", "int64") for size in ("height", "width", "channels")),
                Field(f"{name}/source_id", "string"),
            ]
        if self.type == "boxes":
            unit = "_pixels" if self.pixels == "keep" else ""
            return [Field(f"{name}/{side}{unit}", "float32", (VARIABLE,)) for side in BOX_SIDES]
        dtype = _STORED_AS.get(self.type, self.type)
        if self.weight_separator is not None:
            return [
                Field(f"{name}/key", dtype, self.shape, self.names),
                Field(f"{name}/value", "float32", self.shape),
            ]
        if len(self.shape) < 2:
            return [Field(name, dtype, self.shape, self.names)]
        lengths = [f"{name}/ragged_row_lengths_{level}" for level in range(len(self.shape) - 1)]
        return [
            Field(f"{name}/ragged_flat_values", dtype, (VARIABLE,), self.names),
            *(Field(key, "int64", (VARIABLE,)) for key in lengths),
        ]


@dataclass(frozen=True)
class Schema:
    """The features of a table or a dataset, in order."""

    features: tuple[Feature, ...]
    infer_others: bool = False  # Whether the columns that it does not name are inferred, or left out.
    drop: tuple[str, ...] = ()
    # For serving a dataset whose steps saw NaN as a number and dates in text as letters.
    is_literal: bool = False
    # The columns that a step needs with their nesting. Where they have any, they are read as json.
    whole: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # The features that were inferred as numbers from text, with the flags of their cells.
    inferred_numbers: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def is_complete(self) -> bool:
        """Whether nothing is left to infer."""
        return not self.infer_others and all(feature.type != AUTO for feature in self.features)

    @cached_property
    def sources(self) -> frozenset[str]:
        """Every column that a feature may be read from. A file may spell one in another letter case."""
        return frozenset(source for feature in self.features for source in feature.sources)

    @cached_property
    def scalar_types(self) -> dict[str, str | None]:
        """For each of `sources`, its type where all that is read from it is scalars of one type."""
        types: dict[str, str | None] = {}
        for feature in self.features:
            type = None if feature.shape else feature.type
            for source in feature.sources:
                types[source] = type if types.get(source, type) == type else None
        return types

    def fields(self) -> list[Field]:
        return [each for feature in self.features for each in feature.fields()]
