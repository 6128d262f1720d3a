"""The kernel's reading of numbers against its Python twin and Python's own float and int."""

import random
import struct

import numpy as np
import pyarrow as pa
import pytest

from shardwright.schema.cells.numbers import MARKERS
from shardwright.schema.cells.parse import AS_FLOAT64, AS_INT64, AS_TEXT, CellTable, profile_cells
from shardwright.table.files import CellStyle
from tests.oracles import cells as oracle

STYLES = [CellStyle(), CellStyle(".", ", '"), CellStyle(",", ". '", markers=False)]
PIECES = [
    *"0000123456789..,,-+eE '",
    "000",
    "123",
    ",456",
    ".789",
    "\xa0",
    "\u202f",
    "\u2019",
    "\u2212",
    "\t",
    "\0",
]
EDGES = [
    *(
        f"{sign}{2**power + step}{tail}"
        for sign in "-+ "
        for power in (24, 53, 63, 64)
        for step in (-1, 0, 1)
        for tail in ("", ".0")
    ),
    *MARKERS,
    *[
        "NaN",
        "-nan",
        "+Inf",
        "-infinity",
        "TRUE",
        "false",
        "1e308",
        "9e308",
        "1e309",
        "5e-324",
        "1e-325",
        "1e38",
        "9e37",
    ],
    *[
        "0e5",
        "1e99999999999",
        "1,23,456",
        "1,23",
        "0,123",
        "1." + "0" * 398,
        "1." + "0" * 399,
        "1" + "0" * 30 + "e-30",
    ],
]


def converted(cells, kind, style):
    ((values, failed, had_markers),) = CellTable.of(cells).convert([0], [kind], style)
    return [repr(value) for value in values.to_pylist()], list(failed), had_markers


@pytest.mark.parametrize("style", STYLES)
def test_numbers_equal_their_twin(style, monkeypatch):
    rng = random.Random(1)
    cells = EDGES + ["".join(rng.choices(PIECES, k=rng.choice([1, 2, 3, 4, 6, 9]))) for _ in range(4000)]
    column = pa.array(["skipped", None, *cells])[1:]

    def read():
        profiles = [profile_cells(column[index : index + 1], style) for index in range(1000)]
        profiles += [profile_cells(column[index : index + 12], style) for index in range(0, len(column), 12)]
        return profiles, converted(column, AS_INT64, style), converted(column, AS_FLOAT64, style)

    compiled = read()
    oracle.replace_kernel(monkeypatch)
    assert compiled == read()


def test_floats_are_the_nearest_double():
    rng = random.Random(2)
    cells = [repr(struct.unpack("d", rng.randbytes(8))[0]) for _ in range(5000)]
    cells += [f"{rng.gauss(0, 10 ** rng.randint(-4, 9)):.{rng.randint(0, 22)}f}" for _ in range(30_000)]
    for _ in range(5000):  # Halfway between two doubles, and one digit to either side.
        shift = rng.randint(1, 3)
        digits = str((2 * rng.randrange(2**52, 2**53) + 1) * 5**shift + rng.randint(-1, 1))
        cells.append(f"{digits[:-shift]}.{digits[-shift:]}")
    assert converted(pa.array(cells), AS_FLOAT64, CellStyle())[0] == [repr(float(cell)) for cell in cells]


def test_integers_are_exact():
    rng = random.Random(3)
    values = [rng.randrange(-(2**bits), 2**bits) for bits in range(64) for _ in range(50)]
    assert converted(pa.array(map(str, values)), AS_INT64, CellStyle())[0] == [*map(repr, values)]


def test_edges_that_point_anywhere_stay_inside_the_text():
    rng = np.random.default_rng(4)
    data = np.frombuffer(b'12,"a""b", 3.5 ,"', np.uint8).copy()
    for _ in range(300):
        edges = rng.choice([*range(20), 2**31, 2**32 - 1], 30).astype(np.uint32)
        table = CellTable(data, edges, 10, 2, True, '"', "", bool(rng.integers(2)))
        for text in table.convert([0, 1, 0], [AS_TEXT, AS_INT64, AS_FLOAT64], CellStyle())[
            0
        ].values.drop_null():
            assert set(text.as_py().encode()) <= set(data.tobytes())
    for rows, column in [(11, 0), (10, 2)]:
        with pytest.raises(ValueError, match="out of range"):
            CellTable(data, edges, rows, 2).convert([column], [AS_TEXT], CellStyle())
