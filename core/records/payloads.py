"""Records in memory. They stay where they were read, so slicing, joining and shuffling copy no data."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import DatasetError
from shardwright.records.frames import FOOTER_BYTES, HEADER_BYTES, Frames

_BATCH_BYTES = 32 << 20


class Stretch(NamedTuple):
    url: str
    first: int  # The number of the first frame in its shard.
    frames: Frames


def record_error(url: str, record: int, problem: object) -> DatasetError:
    return DatasetError(
        f"Cannot read record {record} of {url}: {problem}. `shardwright verify` lists all that is damaged."
    )


@dataclass(frozen=True)
class Payloads:
    stretches: tuple[Stretch, ...]
    buffers: tuple[bytes, ...]  # The stretches' data, which each batch would otherwise gather anew.
    places: NDArray[np.int64]  # For each record: its stretch's number, and its payload's start and end there.

    @staticmethod
    def of(stretch: Stretch) -> "Payloads":
        offsets = stretch.frames.offsets
        places = np.zeros((len(offsets) - 1, 3), np.int64)
        places[:, 1] = offsets[:-1] + HEADER_BYTES
        places[:, 2] = offsets[1:] - FOOTER_BYTES
        return Payloads((stretch,), (stretch.frames.data,), places)

    @staticmethod
    def join(parts: Sequence["Payloads"]) -> "Payloads":
        if len(parts) == 1:
            return parts[0]
        stretches: list[Stretch] = []
        buffers: list[bytes] = []
        places, at = np.concatenate([part.places for part in parts]), 0
        for part in parts:
            places[at : (at := at + len(part)), 0] += len(stretches)
            stretches += part.stretches
            buffers += part.buffers
        return Payloads(tuple(stretches), tuple(buffers), places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, which: slice | NDArray[np.intp]) -> "Payloads":
        places = self.places[which] if isinstance(which, slice) else self.places.take(which, axis=0)
        return Payloads(self.stretches, self.buffers, places)

    def payloads(self) -> list[bytes]:
        buffers = self.buffers
        return [
            buffers[stretch][start:end] for stretch, start, end in zip(*self.places.T.tolist(), strict=True)
        ]

    def error(self, row: int, problem: object) -> DatasetError:
        stretch, start, _ = self.places[row].tolist()
        url, first, frames = self.stretches[stretch]
        return record_error(url, first + int(frames.offsets.searchsorted(start)) - 1, problem)


def in_batches(runs: Iterable[Payloads], size: int, drop_remainder: bool = False) -> Iterator[Payloads]:
    batches = in_bounded_batches(runs, size, math.inf)
    return (batch for batch in batches if len(batch) == size or not drop_remainder)


def in_bounded_batches(
    runs: Iterable[Payloads], most_records: int, most_bytes: float | None = None
) -> Iterator[Payloads]:
    """Batches of `most_records`, or of fewer where the records are large."""
    waiting, count, size = list[Payloads](), 0, 0
    for run in runs:
        at = 0
        while at < len(run):
            waiting.append(part := run[at : at + most_records - count])
            at, count = at + len(part), count + len(part)
            if count < most_records:
                size += int((part.places[:, 2] - part.places[:, 1]).sum())
            if count == most_records or size >= (most_bytes or _BATCH_BYTES):
                yield Payloads.join(waiting)
                waiting, count, size = [], 0, 0
    if waiting:
        yield Payloads.join(waiting)
