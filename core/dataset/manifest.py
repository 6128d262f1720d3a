"""The manifest: all that Shardwright knows of a dataset. It is written last, and holds no clock time."""

import re
from typing import Any, TypeVar

import msgspec

from shardwright.errors import DatasetError
from shardwright.records.files import Shard, StoredFile
from shardwright.schema.model import Encodings, Field, Meaning
from shardwright.splits.options import SplitRule
from shardwright.table.files import CellStyle

T = TypeVar("T")

FORMAT_VERSION = 1
# Its shards are the user's files. A release that would delete them on overwriting refuses this version.
ADOPTED_VERSION = 2
# A feature has a `pad_value`. A release that would pad it with 0 refuses this version.
PAD_VALUE_VERSION = 3
# It was made of encoded columns. A release whose preprocessor would take raw values for ids refuses this one.
INHERITED_VERSION = 4
LATEST_VERSION = INHERITED_VERSION


class Split(msgspec.Struct, frozen=True):
    name: str
    shards: list[Shard]

    @property
    def records(self) -> int:
        return sum(shard.records for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(shard.file.bytes for shard in self.shards)


class RowCounts(msgspec.Struct, frozen=True):
    """read + added = written + rejected + dropped. Only a map or a step adds or drops rows."""

    read: int
    written: int
    rejected: int = 0
    dropped: int = 0
    added: int = 0


class StepRecord(msgspec.Struct, frozen=True):
    name: str
    settings: Any
    rows_in: int
    rows_out: int
    counts: dict[str, int] = {}  # What else the step counted.
    remarks: list[str] = []  # The same, for people.
    needs: list[str] | msgspec.UnsetType = msgspec.UNSET  # The columns that a user's step says it reads.


class Basis(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a fit took for granted about one column. None stands for what an earlier release left unsaid."""

    made_by: list[str] | None = None  # How its values were read, and the steps that computed them.
    unknown: float | None = None  # The share of its values that were unknown in the fit's own data.


class ColumnRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a column was read, and so how a request's value for it is read."""

    cells: CellStyle | None = None  # Where it was CSV.
    missing: tuple[str, ...] = ()
    trims: bool = False
    spelling: str | None = None  # As `Source.respelled` gives it.


class InputRules(ColumnRules, frozen=True, omit_defaults=True):
    """Those of the job's input."""

    meanings: dict[str, Meaning] = {}  # By feature, before the steps.
    map_meanings: dict[str, Meaning] = {}  # Those of a map's input.
    columns: dict[str, ColumnRules] = {}  # By folded name, those with their own, such as another table's.

    def of(self, column: str) -> ColumnRules:
        return self.columns.get(column.casefold()) or ColumnRules(self.cells, self.missing, self.trims)


class JobRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What serving and `--fitted` need of a job. The fields are those of its manifest."""

    options: dict[str, Any]
    schema_before_steps: dict[str, Any]
    steps: list[StepRecord] = []
    map_input_schema: dict[str, Any] | None = None
    fit_bases: dict[str, dict[str, Basis]] = {}
    decimal_mark: str | None = None
    input_rules: InputRules | None = None
    prefix: str = ""  # Before the paths of its steps' files.


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    written_by: str
    name: str
    compression: str | None
    schema: dict[str, Any]  # In the form of a schema file.
    fields: list[Field]  # The Example's keys, in the schema's order.
    missing: dict[str, int]  # For each key with gaps, the records that lack it.
    splits: list[Split]
    rows: RowCounts
    rejects_by_reason: dict[str, int] = {}
    split_hash: str | None = None
    options: dict[str, Any] = {}  # Those that decide the content.
    inputs_fingerprint: str | None = None
    side_files: list[StoredFile] = []  # All else that belongs to the dataset, but for the manifest.
    notices: list[str] = []
    steps: list[StepRecord] = []
    # For serving. Each is there only where it applies.
    map_input_schema: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    schema_before_steps: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    input_rules: InputRules | msgspec.UnsetType = msgspec.UNSET  # Releases up to 0.2 wrote none.
    earlier_jobs: list[JobRecord] | msgspec.UnsetType = msgspec.UNSET  # Those that encoded its input.
    encodings: dict[str, Encodings] | msgspec.UnsetType = msgspec.UNSET
    fits: dict[str, str] | msgspec.UnsetType = msgspec.UNSET  # Their digests, as 0.2 compares them.
    fit_bases: dict[str, dict[str, Basis]] | msgspec.UnsetType = msgspec.UNSET  # By each fit's path.
    decimal_mark: str | msgspec.UnsetType = msgspec.UNSET
    split_rule: SplitRule | msgspec.UnsetType = msgspec.UNSET
    chosen_by: list[SplitRule] | msgspec.UnsetType = msgspec.UNSET  # Of whose splits the input had only some.
    adopted: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_adopted(self) -> bool:
        """Manifests from before the field `adopted` say so by their version alone."""
        return self.format_version == ADOPTED_VERSION if self.adopted is msgspec.UNSET else self.adopted

    @property
    def is_copy(self) -> bool:
        """Whether it holds values of earlier jobs as they were, though perhaps not of all their columns."""
        return bool(self.earlier_jobs) and len(self.jobs) == len(self.earlier_jobs or ())

    @property
    def jobs(self) -> list[JobRecord]:
        """Those that made its values of raw rows, oldest first."""
        options = {name: each for name, each in self.options.items() if name.startswith(("schema", "map"))}
        own = JobRecord(
            options=options,
            schema_before_steps=self.schema_before_steps or self.schema,
            steps=self.steps,
            map_input_schema=self.map_input_schema or None,
            fit_bases=self.fit_bases or {},
            input_rules=self.input_rules or None,
            decimal_mark=self.decimal_mark or None,
        )
        is_copy = self.earlier_jobs and not (self.steps or options)
        return [*(self.earlier_jobs or ()), *([] if is_copy else [own])]

    def files(self) -> list[StoredFile]:
        """Those that Shardwright wrote, and may therefore remove."""
        shards = [shard for split in self.splits for shard in split.shards]
        if self.is_adopted:
            return [*(shard.index for shard in shards), *self.side_files]
        return [*(file for shard in shards for file in (shard.file, shard.index)), *self.side_files]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class _Versioned(msgspec.Struct):
    format_version: int


def parse_stored(data: bytes, url: str, kind: type[T], strict: bool = True) -> T:
    """The JSON of a file that a dataset or a dated job keeps."""
    try:
        return msgspec.json.decode(data, type=kind, strict=strict)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DatasetError(f"{url} is damaged: {error}.") from None


def parse_manifest(data: bytes, url: str) -> Manifest:
    if (version := parse_stored(data, url, _Versioned).format_version) > LATEST_VERSION:
        raise DatasetError(
            f"{url} has format version {version}, and this release reads up to version {LATEST_VERSION}. "
            "Upgrade shardwright."
        )
    manifest = parse_stored(data, url, Manifest)
    adopted = [shard.file for split in manifest.splits for shard in split.shards if manifest.is_adopted]
    for file in [*manifest.files(), *(file for file in adopted if not is_absolute(file.path))]:
        if not is_inside(file.path):
            raise DatasetError(f"{url} is damaged: the path {file.path!r} leads out of the dataset.")
    if both := {file.path for file in adopted} & {file.path for file in manifest.files()}:
        raise DatasetError(f"{url} is damaged: it lists {min(both)!r} both as adopted and as its own.")
    return manifest


def is_absolute(path: str) -> bool:
    """A URL or a whole path, as only an adopted file may have."""
    return re.match(r"/|[A-Za-z][A-Za-z0-9+]*:/", path) is not None


def is_inside(path: str) -> bool:
    """Whether a path from metadata stays within the dataset's folder."""
    parts = path.replace("\\", "/").split("/")
    return "" not in parts and ".." not in parts and path[1:3] not in (":/", ":\\")
