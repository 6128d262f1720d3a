import numpy as np
import pyarrow as pa

from shardwright.transforms.write_dataset import Joiner, Placed


def batch(start, count, type=None, width=0):
    keys = np.arange(start, start + count, dtype=np.uint64)
    texts = pa.array([str(key).ljust(width) for key in keys], type)
    return Placed({"text": texts}, keys.astype(np.int64) % 3, keys)


def test_tiny_batches_of_one_kind_are_joined_and_each_row_keeps_its_split_and_key():
    words = pa.dictionary(pa.int8(), pa.string())
    batches = [
        *(batch(0, 2), batch(2, 3)),
        *(batch(5, 2000), batch(2005, 2, width=10**6), batch(2007, 4, words)),  # Each goes on as it is.
        *(batch(2011, 1), batch(2012, 7, pa.large_string())),
    ]
    joiner = Joiner()
    given = [*(ready for each in batches for ready in joiner.add(each)), *joiner.flush()]
    assert [len(each.keys) for each in given] == [2000, 2, 4, 6, 7]
    assert sorted(key for each in given for key in each.keys) == list(range(2019))
    for columns, splits, keys in given:
        assert list(map(int, columns["text"].to_pylist())) == keys.tolist()
        assert splits.tolist() == (keys % 3).tolist()


def test_what_is_held_is_bounded():
    joiner = Joiner()
    ready = [len(each.keys) for _ in range(100) for each in joiner.add(batch(0, 1, width=100_000))]
    assert ready == [21] * 4
