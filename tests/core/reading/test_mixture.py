import pickle
from collections import Counter
from itertools import chain, islice, product

import pytest

import shardwright
from shardwright import DatasetError, MultiSplitInfo, SplitInfo, UsageError, mix
from shardwright.schema.model import Field
from tests.support.datasets import ID, numbered, write_dataset
from tests.support.training import fetched_from_shards, lists, steps_of

APART = 100_000  # Each source's ids begin at a multiple of this.
SIZES = (6000, 3001, 7)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def source(number, size):
        splits = {"train": numbered(size // 2, size - size // 2, start=(number + 1) * APART)}
        folder = tmp_path_factory.mktemp("source")
        return shardwright.load(write_dataset(folder, splits, compression="gzip" if number == 2 else None))

    return [source(*each) for each in enumerate(SIZES)]


def start(sources, weights=(0.6, 0.33, 0.07), **options):
    options = {"global_batch_size": 60, "buffer_bytes": 100_000} | options
    return mix(zip(sources, weights, strict=True)).training_batches("train", **options)


@pytest.mark.parametrize("hosts", [1, 3])
def test_the_shares_hold_over_any_stretch(sources, hosts):
    steps = lists(islice(start(sources, host=(hosts - 1, hosts)), 60))
    for first, length in product(range(50), (1, 4, 10)):
        counts = Counter(i // APART for i in chain(*steps[first : first + length]))
        for number, share in enumerate((0.6, 0.33, 0.07), 1):
            slack = 2 if hosts == 1 else 3 + length / 2
            assert abs(counts[number] - share * length * 60 / hosts) <= slack


def test_a_source_that_runs_out_starts_again_in_a_new_order(sources):
    batches, seen = start(sources, (1, 4, 1), global_batch_size=600), Counter()
    assert batches.restarts == batches.drawn == [0, 0, 0]
    for step in range(1, 17):
        seen.update(next(batches)["id"].tolist())
        assert batches.drawn == [100 * step, 400 * step, 100 * step]
        for number, size in enumerate(SIZES):
            counts = [seen[(number + 1) * APART + i] for i in range(size)]
            assert max(counts) - min(counts) <= 1
            assert max(counts) == batches.restarts[number] + 1
    assert batches.restarts == [0, 2, 228]
    alone = list(chain(*lists(start(sources[2:], [1], global_batch_size=7, epochs=5))))
    assert len({tuple(alone[at : at + 7]) for at in range(0, 35, 7)}) == 5


def test_a_mix_is_elastic(sources):
    def hosts_at(count, state=None):
        hosts = [start(sources, host=(host, count)) for host in range(count)]
        for each in hosts if state else ():
            each.load_state_dict(state)
        return hosts

    whole, running = lists(islice(start(sources), 9)), hosts_at(4)
    for done, count in enumerate((1, 2, 3, 5, 6)):
        resumed = hosts_at(count, running[done % 4].state_dict())
        assert resumed[0].restarts == running[0].restarts
        assert steps_of([islice(each, 4) for each in resumed]) == whole[done : done + 4]
        assert steps_of([islice(each, 1) for each in running]) == [whole[done]]
    assert lists(islice(pickle.loads(pickle.dumps(start(sources, worker=(1, 2)))), 4)) == whole[1::2]
    assert lists(islice(start(sources, (60, 33, 7)), 9)) == whole
    by_host = start(sources, batch_size=30, global_batch_size=None, host=(0, 2))
    assert next(by_host)["id"].tolist() == whole[0][:30]
    with pytest.raises(UsageError, match="weights"):
        start(sources, (1, 1, 1)).load_state_dict(running[0].state_dict())


def test_an_epoch_is_as_long_as_the_sources_together(sources):
    batches = start(sources, global_batch_size=1000, epochs=2)
    assert len(lists(batches)) == 2 * batches.batches_per_epoch == 2 * (sum(SIZES) // 1000)


def test_eight_hosts_fetch_little_more_than_they_train_on(sources, monkeypatch):
    for source in sources:
        list(source.records())
    sizes = fetched_from_shards(monkeypatch)
    for host in range(8):
        lists(start(sources[:2], SIZES[:2], global_batch_size=512, host=(host, 8), epochs=1))
    assert 0.9 < sum(sizes) / sum(source.splits["train"].num_bytes for source in sources[:2]) < 1.25


def test_a_small_source_is_read_once(sources, monkeypatch):
    list(sources[2].records())
    sizes = fetched_from_shards(monkeypatch)
    assert len(lists(start(sources[2:], [1], epochs=20))) == 20
    assert sum(sizes) == sources[2].splits["train"].num_bytes


def test_split_infos_are_sources(sources):
    first, second, third = sources
    joined = MultiSplitInfo("joined", [second.splits["train[:2]"], third.splits["train[-2:]"]])
    part = pickle.loads(pickle.dumps(first.splits["train[:4]"]))
    batch = next(mix([(part, 1), (joined, 1)]).training_batches(global_batch_size=8))
    expected = [*range(APART, APART + 4), 2 * APART, 2 * APART + 1, 3 * APART + 5, 3 * APART + 6]
    assert sorted(batch["id"]) == expected
    beside = mix([(part, 1), (third, 1)]).training_batches("train[:4]", global_batch_size=8)
    assert sorted(next(beside)["id"])[4:] == list(range(3 * APART, 3 * APART + 4))


@pytest.mark.parametrize(
    ("field", "extra", "message"),
    [
        (Field("x", "float32"), {}, "'x': it is int64 in .*a, and float32 in .*b"),
        (Field("x", "int64", (-1,)), {}, "'x': it is int64 .* list of int64"),
        (Field("y", "int64"), {}, "'x': it is int64 in .*a, and absent in .*b"),
        (Field("x", "int64"), {"schema": {"features": {"id": "int64", "x": "date"}}}, "'x': .* date"),
    ],
)
def test_chosen_columns_must_agree(tmp_path, field, extra, message):
    first = write_dataset(tmp_path / "a", {"train": [[{"id": 1, "x": 1}]]}, [*ID, Field("x", "int64")])
    second = write_dataset(tmp_path / "b", {"train": [[{"id": 2}]]}, [*ID, field], **extra)
    mixed = mix([(shardwright.load(first), 1), (shardwright.load(second), 1)])
    with pytest.raises(DatasetError, match=message):
        mixed.training_batches("train", global_batch_size=2)
    assert sorted(next(mixed.training_batches("train", global_batch_size=2, columns=["id"]))["id"]) == [1, 2]


def test_lists_of_lists_must_agree_in_their_declared_types(tmp_path):
    fields = [*ID, *(Field(f"x/ragged_{key}", "int64", (-1,)) for key in ("flat_values", "row_lengths_0"))]
    sources = []
    for kind in ("date", "timestamp"):
        schema = {"features": {"id": "int64", "x": {"type": kind, "shape": [-1, -1]}}}
        folder = write_dataset(tmp_path / kind, {"train": numbered(1)}, fields, schema=schema)
        sources.append((shardwright.load(folder), 1))
    with pytest.raises(DatasetError, match=r"'x': it is date .* timestamp"):
        mix(sources).training_batches("train", global_batch_size=2)
    assert list(next(mix(sources).training_batches("train", global_batch_size=2, columns=["id"]))) == ["id"]


def test_a_gap_in_one_source_gives_every_batch_its_mask(sources, tmp_path):
    gaps = shardwright.load(write_dataset(tmp_path, {"train": [[{}]]}))
    batch = next(mix([(sources[0], 3), (gaps, 1)]).training_batches("train", global_batch_size=8))
    assert batch["id/present"].tolist() == (batch["id"] > 0).tolist()
    assert batch["id/present"].sum() == 6


def test_wrong_arguments(sources):
    first = sources[0]

    def batches(source, *split, **options):
        return mix([(source, 1)]).training_batches(*split, global_batch_size=2, **options)

    for call, message in [
        (lambda: mix([]), "pairs"),
        (lambda: mix(first), "pairs"),
        (lambda: mix([first]), "pairs"),
        (lambda: mix([("out", 1)]), "pairs"),
        *((lambda w=w: mix([(first, w)]), "above 0") for w in (0, -1, float("nan"), float("inf"), "1")),
        (lambda: mix([(first, 1), (first, 1e-12)]), "billionth"),
        (lambda: mix([(SplitInfo("train", [1], ["a"]), 1)]), "no loaded dataset"),
        (lambda: batches(first), "Name the split"),
        (lambda: batches(first.splits["train"], "train"), "leave out the split"),
        (lambda: batches(first, "test"), "In <Dataset .*test"),
        (lambda: batches(first, "train[:0]"), "no records"),
        (lambda: batches(first, "train", columns=["idd"]), "Did you mean 'id'"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
