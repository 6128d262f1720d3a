import numpy as np
import pyarrow as pa

from shardwright.table.batches import joined
from shardwright.table.rows import Rows


def test_batches_join_in_order_whatever_their_arrow_types():
    def batch(numbers, words, kind, lines=None):
        coded = pa.array(words).dictionary_encode()
        columns = {
            "coded": coded,
            "mixed": coded if lines else pa.array(words, pa.large_string()),
            "x": pa.array(numbers, kind),
        }
        return Rows(columns, np.array(numbers), lines=lines and np.array(lines))

    batches = [
        batch([4, 5], ["a", None], pa.float32(), [6, 7]),
        batch([6, 7], ["a", None], pa.float32()),
        batch([0, 1], ["b", "a"], pa.float64()),
    ]
    rows = joined(batches)
    assert (
        rows.columns["coded"].to_pylist()
        == rows.columns["mixed"].to_pylist()
        == ["b", "a", "a", None, "a", None]
    )
    assert rows.columns["x"].to_pylist() == rows.numbers.tolist() == [0, 1, 4, 5, 6, 7]
    assert rows.lines.tolist() == [0, 0, 6, 7, 0, 0]
