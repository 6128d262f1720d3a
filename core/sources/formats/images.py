"""Images in a folder for each class, with a row for each file."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.errors import Notices
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature
from shardwright.sources.formats.opening import BinaryFile
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.table.files import InputFile
from shardwright.table.rows import Rows


def classes_of(files: Iterable[InputFile]) -> tuple[str, ...]:
    return tuple(sorted({storage.basename(storage.parent(file.url)) for file in files}))


class ImagesSource(Source):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        profile = Profile.of_columns(file, {"image": pa.large_binary(), "label": pa.string()})
        features = (Feature("image", "image"), Feature("label", "label", names=reading.classes))
        return [
            Chunk(file, "images", 0, file.size, rows=1, summary=SurveyedFile([], profile, features=features))
        ]

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        file = chunk.file
        with BinaryFile(file, "an image") as opened:
            image = pa.array([opened.read()], pa.large_binary())
        columns = {"image": image, "label": pa.array(classes_of([file]))}
        yield Rows(columns, np.zeros(1, np.int64), file, raw=lambda _: storage.basename(file.url))
