"""The compiled kernel. Offsets, starts and sizes are int64, and edges and spans uint32."""

from collections.abc import Callable
from typing import Any, NewType, TypeAlias

# Anything with the buffer protocol, which NumPy's stubs do not declare before Python 3.12.
_Buffer: TypeAlias = Any
_Marks: TypeAlias = tuple[int, int]  # The decimal mark, and a bit for each mark that groups digits.
_Grammar: TypeAlias = tuple[int, int, int, bool, bool]  # Delimiter, quote, escape, trim, keep_blank.
# Data, edges, rows, width, delimited, quote, escape, trim, markers of missing cells, columns.
_Cells: TypeAlias = tuple[_Buffer, _Buffer, int, int, bool, int, int, bool, bool, bytes, _Buffer]
_Records: TypeAlias = tuple[_Buffer, _Buffer, _Buffer]  # Data, starts, sizes.
_Tokens: TypeAlias = tuple[_Buffer, int, _Buffer, _Buffer]  # A hash table: slots, seed, values, offsets.
_Indices: TypeAlias = tuple[_Buffer, _Buffer | None, int, int]  # Data, validity, first, count.
_DecodePlan = NewType("_DecodePlan", object)

def masked_crc(data: _Buffer, use_table: bool = False, /) -> int:
    """The CRC-32C, masked as in a TFRecord. `use_table` does without the processor's instruction."""

def encode(
    columns: list[tuple[Any, ...]], first_row: int, out: _Buffer, ends: _Buffer, signature: int = 0, /
) -> int:
    """Gives how many rows fitted, and notes where each record ends."""

def gather(
    records: _Records, out: _Buffer, ends: _Buffer, keys: list[tuple[bytes, int]] = ..., signature: int = 0, /
) -> int:
    """Copies records into a run, and gives how many fitted. With a signature, it frames the compact ones."""

def mix_keys(keys: _Buffer, present: _Buffer = ..., offsets: _Buffer = ..., data: _Buffer = ..., /) -> None:
    """A step of SplitMix64 for each, in place. The values of a column are hashed into them first."""

def find_frames(data: bytes, check_payloads: bool, /) -> tuple[bytes, bytes]:
    """As int64s: the offsets of the leading whole frames and their end, and the numbers of the damaged."""

def decode_plan(fields: tuple[tuple[str, int, int, str | None], ...], /) -> _DecodePlan:
    """Takes the key, dtype, length and flag of each field."""

def decode_columns(plan: _DecodePlan, buffers: tuple[bytes, ...], places: _Buffer, /) -> list[Any] | None:
    """Each key's presence, row offsets, values and value offsets. None for an unusual encoding."""

def decode_row(plan: _DecodePlan, blank: dict[str, Any], payload: bytes, /) -> dict[str, Any] | None:
    """A filled copy of `blank`. None for an unusual encoding."""

def survey_keys(data: bytes, places: _Buffer, /) -> list[tuple[str, int, int, int, int, bool]] | None:
    """Each key, with its kinds, filled and empty counts, longest list and whether it is binary."""

def fill_strings(objects: _Buffer, values: _Buffer, offsets: _Buffer, as_text: bool, /) -> None: ...
def string_crcs(values: _Buffer, offsets: _Buffer, /) -> bytearray:
    """Each value's masked CRC-32C, as uint32."""

def add_tokens(table: _Tokens, counts: _Buffer, sums: _Buffer, /) -> None:
    """Adds each count to the first of its equals."""

def visit_indices(indices: _Indices, by_index: _Buffer, out: _Buffer = ..., /) -> None:
    """Counts each index or, with `out`, looks each up."""

def find_tokens(table: _Tokens, values: _Buffer, offsets: _Buffer, places: _Buffer, /) -> None:
    """A place is -1 where the token is not there."""

def is_utf8(data: _Buffer, /) -> bool: ...
def weigh_backslashes(data: _Buffer, delimiter: int, quote: int, /) -> int:
    """Tells what the backslashes of some text precede."""

def scan_records(
    data: _Buffer,
    grammar: _Grammar,
    comment: bytes,
    headings: bytes,
    fewest: int,
    width: int,
    final: bool,
    stop: int,
    places: _Buffer = ...,
    edges: _Buffer = ...,
    /,
) -> tuple[int, int, int, int, int, int]:
    """Counts the records of delimited text, or finds their cells."""

def split_spans(
    data: _Buffer, spans: _Buffer, delimiter: int, width: int, faults: _Buffer, edges: _Buffer, /
) -> None:
    """Finds the cells inside spans of text."""

def arrange_pairs(
    data: _Buffer,
    spans: _Buffer,
    names: bytes,
    between: int,
    after_key: int,
    text: _Buffer,
    edges: _Buffer,
    faults: _Buffer,
    seen: _Buffer,
    /,
) -> int:
    """Rewrites lines of key-value pairs as a cell for each key."""

def tally_cells(cells: _Cells, first: _Marks, second: _Marks, tallies: _Buffer, /) -> None:
    """Adds what some columns hold to their tallies, for two sets of marks."""

def convert_cells(
    cells: _Cells, kinds: bytes, marks: _Marks, markers: bool, allocate: Callable[[int], _Buffer], /
) -> tuple[Any, list[tuple[int, int, int, int, int, int]]]:
    """Writes some columns as Arrow buffers of text or numbers."""

def scan_json(data: _Buffer, most_depth: int, most_cells: int, /) -> tuple[int, int, bytes, list[Any]]:
    """The bytes and lines that were read, each row's line, and the root's key and node unless it declines."""

def row_at(blank: dict[str, None], columns: list[list[Any]], index: int, /) -> dict[str, Any]:
    """A dict with the keys of `blank`."""

def plain_size(row: object, /) -> int:
    """The length of its texts, or -1 unless it is a dict of plain, unchanging values."""

def transposed(rows: tuple[Any, ...], width: int, /) -> list[list[Any]] | None:
    """A list for each key, or None unless all are dicts with the same keys."""

def plain_column(values: list[Any], /) -> tuple[type, bytes, bytes, bytes] | None:
    """Their one type of int, float and str, and Arrow's three buffers."""
