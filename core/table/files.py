"""A file that rows are read from, and how its cells of text are to be read."""

from dataclasses import dataclass, field
from typing import Any

IN_MEMORY = "shardwright+memory://"  # Starts the location of a table of this process.


@dataclass(frozen=True)
class Snapshot:
    """One state of a Delta or an Iceberg table, or of a dataset that is read as input."""

    table: str
    format: str
    version: str
    schema: bytes  # Arrow's, packed.
    mapping: str = ""  # How its columns are found in a file, in the format's own terms.
    unstored: tuple[str, ...] = ()  # Columns that come from the log, even where a file holds them too.


@dataclass(frozen=True)
class TableFile:
    """What a table's log says of one of its files."""

    snapshot: Snapshot
    partition: str  # The same for the files of one partition. For a dataset's shard, its split.
    values: tuple[tuple[str, Any], ...] = ()  # For columns that the file does not hold.
    deleted: bytes = b""  # The numbers of its deleted rows, packed.


@dataclass(frozen=True)
class InputFile:
    url: str
    size: int
    version: str
    index: int = 0  # Its place among all the job's files.
    split: str | None = None  # For data that is already split.
    partitions: tuple[tuple[str, str | None], ...] = ()  # From its `key=value` folders.
    key_range: range = range(2**64)  # Its share of the keys, where records stay in input order.
    table: TableFile | None = None
    memory: str | None = None  # The location of a table in memory, whose `url` is only its name.
    database: Any = field(default=None, compare=False, repr=False)  # Its source, if it is no real file.

    @property
    def place(self) -> str:
        """Where it counts as lying. A table may list files that lie elsewhere, as a shallow clone does."""
        root = f"{self.table.snapshot.table}/" if self.table else ""
        return self.url if self.url.startswith(root) else root

    @property
    def is_shard(self) -> bool:
        """Whether it belongs to a dataset, and has the split that it has there."""
        return self.table is not None and self.table.partition == self.split


@dataclass(frozen=True)
class CellStyle:
    """How a file writes its values. `CellStyle()` is the plain style."""

    decimal: str = "."
    thousands: str = ""  # Every mark that may group digits.
    markers: bool = True  # Whether NA and the like are missing in a column that is not text.
    separator: str | None = None  # Between a list's values, for features that name none.
