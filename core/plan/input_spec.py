"""From a job's inputs and options to the scan of its typed rows."""

import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from shardwright import storage
from shardwright.base import lazy
from shardwright.base.options import Fingerprint
from shardwright.base.pickling import SharedInProcess
from shardwright.dataset.manifest import JobRecord
from shardwright.errors import Notices
from shardwright.plan.pins import Pins, with_declarations_of, with_types_of
from shardwright.plan.plan import TYPING
from shardwright.plan.scan import Scan
from shardwright.runtime.runtime import Runtime
from shardwright.schema.conform.rows import with_whole
from shardwright.schema.files import load_schema, schema_to_dict
from shardwright.schema.infer.profile import Profile
from shardwright.schema.infer.resolve import resolve_schema, with_exact_times, with_input_types
from shardwright.schema.model import Feature, Schema
from shardwright.sources import model
from shardwright.sources.formats.csv.header import refuse_headless
from shardwright.sources.formats.images import classes_of
from shardwright.sources.listing.files import Input, Listing, versions_of
from shardwright.sources.options import ReadOptions, TableOptions
from shardwright.sources.survey import Findings, inherit, past_map
from shardwright.splits.options import SplitOptions
from shardwright.steps.fetch import Fetch, fetched, names_files
from shardwright.steps.map.step import MapInput, RowMap, with_declared_text, with_text_kept
from shardwright.steps.nodes import Effects, Hold, Map, Node, Task
from shardwright.steps.registry import StepOptions, whole_columns
from shardwright.steps.stage import Conform, Stage
from shardwright.storage.reads import Reads
from shardwright.table.files import InputFile

# A row that names a file stands for far more bytes than it holds, so few make a task.
_ROWS_PER_FETCH = 256


class FileList:
    """Compressed, since a job's graph is limited to a few megabytes and most workers never look at it."""

    def __init__(self, files: Sequence[InputFile]) -> None:
        self.count, self.bytes = len(files), sum(file.size for file in files)
        # Pickles only refer to these, so something must keep them.
        self.held: list[Any] = [file.database for file in files if isinstance(file.database, SharedInProcess)]
        self._packed = zlib.compress(pickle.dumps(list(files)), 1)

    def __getstate__(self) -> dict[str, Any]:
        return {"count": self.count, "bytes": self.bytes, "_packed": self._packed}

    @lazy
    def all(self) -> list[InputFile]:
        files: list[InputFile] = pickle.loads(zlib.decompress(self._packed))
        return files


@dataclass(frozen=True)
class Origin:
    """What a scan remembers of its input, for the manifest and the commit."""

    listing: Listing
    files: FileList
    guesses: Mapping[tuple[str, str], tuple[str, int]]
    rows: int | None = None  # Of all files. They are counted for a map.
    map_input: Schema | None = None
    map_code: str | None = None  # The map's fingerprint.
    reads: Reads | None = None  # So far. None where there can be none, or not all of them can be known.
    decimal_mark: str | None = None
    pins: Pins | None = None


@dataclass(frozen=True)
class InputSpec:
    """All that is known of a table before its files are opened."""

    listing: Listing
    reading: model.Reading
    declared: Schema | None  # With a map, this describes the map's output.
    row_map: RowMap | None
    file_roots: tuple[str, ...]
    pins: Pins | None
    fitted: JobRecord | None  # The job whose fit this one applies.
    recipe: Mapping[str, Any]  # With the content of the schema and the map in place of their names.
    max_rejects: int | str | None  # Where the options are a whole job's, and it writes.
    files: FileList = field(default_factory=lambda: FileList(()))
    keeps_paths: bool = False  # Whether images and files are left for a later transform to fetch.

    @classmethod
    def of(
        cls,
        inputs: Sequence[Input],
        options: TableOptions,
        output: str | None = None,
        markers: Sequence[str] = (),
        pins: Pins | None = None,
        fitted: JobRecord | None = None,
    ) -> Self:
        """It reads numbers and types as the earlier runs did that made the `pins` and the fit."""
        read_options, recipe = ReadOptions.part_of(options), TableOptions.part_of(options).recipe()
        declared = row_map = None
        if options.schema is not None:
            declared = load_schema(options.schema)
            recipe["schema"] = schema_to_dict(declared)
        if options.depends_on:
            recipe["depends_on"] = versions_of(options.depends_on)
        if function := options.map or options.map_batches:
            row_map = RowMap.load(function, bool(options.map_batches), str(recipe.get("depends_on", "")))
            fingerprint = Fingerprint(f"{row_map.name} ({row_map.fingerprint})", row_map.code.doubt)
            recipe["map" if options.map else "map_batches"] = fingerprint
        elif isinstance(options, StepOptions):
            declared = with_whole(declared, whole_columns(options.steps))
        splits = isinstance(options, SplitOptions) and bool(options.named_splits or options.split_column)
        listing = Listing(inputs, read_options, output, markers, splits, getattr(options, "scratch", None))
        mark = (pins.rules.decimal_mark if pins else None) or (fitted.decimal_mark if fitted else None)
        if mark and not (options.decimal or options.thousands in (".", ",")):
            read_options = replace(read_options, decimal=mark)
        reading = model.Reading(read_options, declared, chunk_bytes=model.CHUNK_BYTES)
        if row_map:
            reading = replace(reading, declared=None, dropped=declared.drop if declared else ())
        if pins and declared and declared.is_complete:
            pins = replace(pins, schema=None)
        roots = tuple(map(storage.normalize, options.file_root))
        max_rejects = getattr(options, "max_rejects", None) if output else None
        return cls(listing, reading, declared, row_map, roots, pins, fitted, recipe, max_rejects)

    def listed(self, notices: Notices, first: int = 0) -> Self:
        """Its files are numbered from `first` on."""
        found = self.listing.files(notices, self.reading)
        files = FileList([replace(f, index=first + f.index) for f in found] if first else found)
        reading = replace(self.reading.for_input_of(files.bytes), is_one_file=files.count == 1)
        if reading.options.format == "images":
            reading = replace(reading, classes=classes_of(files.all))
        return replace(self, files=files, reading=reading)

    def run_by(self, runtime: Runtime) -> Self:
        return replace(self, row_map=self.row_map and self.row_map.run_by(runtime))

    @property
    def splits(self) -> tuple[str, ...]:
        """Those that the inputs name or, once they are listed, those that their folders have."""
        named = [each.split for each in self.listing.inputs if each.split]
        if not named and (own := [file.split for file in self.files.all if file.split]):
            from shardwright.sources.formats.dataset import stored_splits

            named = [*stored_splits(self.files.all), *own]
        return tuple(dict.fromkeys(named))

    @property
    def fetches(self) -> bool:
        return names_files(self.declared) and not self.keeps_paths

    @property
    def may_read(self) -> bool:
        """Whether a run may read other files than its inputs."""
        return self.fetches or bool(self.row_map and self.row_map.code.may_read)

    @property
    def known_reads(self) -> frozenset[bytes]:
        return self.row_map.code.reads if self.row_map else frozenset()

    @property
    def profiles_map(self) -> bool:
        """Whether the schema has to wait for what the map makes."""
        return self.row_map is not None and not (self.declared and self.declared.is_complete)

    def input_schema(self, findings: Findings) -> Schema:
        self.listing.options.refuse_unused({value for name, value in findings.guesses if name == "format"})
        refuse_headless(findings.profile, self.reading)
        if not self.row_map:
            return self._as_fitted(findings.schema, findings.profile, findings.notices)
        as_text = self.pins.rules.map_text if self.pins else ()
        had = Schema(tuple(Feature(name, "string") for name in as_text))
        if self.fitted and self.fitted.map_input_schema:
            had = load_schema(self.fitted.map_input_schema)
        known = Schema((), infer_others=True, drop=(*sorted(findings.unknown),)) if findings.unknown else None
        return with_types_of(had, findings.schema(known), None, findings.profile, findings.notices)

    def _as_fitted(
        self, resolve: Callable[[Schema | None], Schema], profile: Profile, notices: Notices
    ) -> Schema:
        """The schema of the rows that the steps get. It is that of the fit, where this job leaves it open."""
        if self.fitted is None:
            return resolve(self.declared)
        theirs = self.fitted.options.get("schema")
        declared = with_declarations_of(load_schema(theirs) if theirs else None, self.declared, profile)
        had = load_schema(self.fitted.schema_before_steps)
        return with_types_of(had, resolve(declared), declared, profile, notices)

    def nodes(self) -> tuple[Node, ...]:
        """The head of the job's plan. `scan` gives each its stages."""
        nodes: list[Node] = []
        if self.row_map:
            effects = Effects(rows="any", is_costly=True, is_own=True)
            nodes += [Map((Task(f"the map {self.row_map.name}", effects=effects),))]
            nodes += [Hold(is_done=True)] * self.profiles_map
        fetching = (Hold(rows_per_chunk=_ROWS_PER_FETCH), Map.of("fetching files"))
        return (*nodes, TYPING, *(fetching if self.fetches else ()))

    def mapping(self, findings: Findings, input_rows: int | None = None) -> Scan:
        """As far as the map's output, which has no schema yet."""
        assert self.row_map is not None
        source = with_declared_text(self.input_schema(findings), self.declared, findings.profile)
        source = with_input_types(source, findings.profile)
        source = with_exact_times(source, self.declared, is_map_input=True)
        encoded, _ = inherit(source, self.files.all, findings, self.listing.assigns_splits)
        row_map = replace(self.row_map, declared=self.declared, input_rows=input_rows, source=encoded)
        stages = Stage(MapInput(source), source), Stage(row_map, row_map.schema(source))
        reading = replace(self.reading, declared=with_text_kept(source, self.declared, findings.profile))
        origin = Origin(self.listing, self.files, findings.guesses, input_rows, source, row_map.fingerprint)
        return Scan((stages,), reading=reading, origin=origin)

    def scan(self, findings: Findings, mapped: Findings | None = None, input_rows: int | None = None) -> Scan:
        """`mapped` is what was seen of the map's output. Then the chunks are those in which it is held."""
        notices, profile = findings.notices, findings.profile
        if self.row_map:
            start, profile = self.mapping(findings, input_rows), mapped.profile if mapped else Profile()
            if mapped:
                notices.merge(mapped.notices)
                start = replace(start, nodes=((), ()))
            # Where the map dropped every row, the next pass fails on that, with the count.
            made_none = self.profiles_map and not (profile.contents or profile.first_bad)

            def resolve(declared: Schema | None) -> Schema:
                if declared:  # What the map never got is not in its output to be dropped.
                    drop = (n for n in declared.drop if n not in findings.unknown or n in profile.contents)
                    declared = replace(declared, drop=tuple(drop))
                return resolve_schema(declared, profile, notices)

            today = Schema(()) if made_none else self._as_fitted(resolve, profile, notices)
        else:
            start, today = Scan(()), self.input_schema(findings)
        pin = self.pins and self.pins.schema
        held = pin.hold(today, profile, self.declared, notices) if pin and today.features else today
        origin = start.origin or Origin(self.listing, self.files, findings.guesses)
        map_input = origin.map_input
        read, lineage = inherit(map_input or held, self.files.all, findings, self.listing.assigns_splits)
        changed = (mapped or findings).changed
        held, lineage = past_map(read, held, lineage, changed) if map_input else (read, lineage)
        held = with_exact_times(with_input_types(held, profile), self.declared)
        typing = (Stage(Conform(held, is_surveyed=not self.row_map or self.profiles_map), held),)
        # A dataset says for itself that it has images, so the plan may not have foreseen a fetch.
        has_files = names_files(held) and not self.keeps_paths
        fetching = (Stage(Fetch(held, self.file_roots), fetched(held)),) if has_files else ()
        nodes = (typing, (), fetching) if self.fetches else (typing + fetching,)
        reads = Reads(set(self.known_reads)).merge((mapped or findings).reads)
        is_listed = self.row_map.code.watch is not None if self.row_map else has_files
        mark = findings.decimal_mark(map_input or held) or (self.fitted.decimal_mark if self.fitted else None)
        pins = self.pins and self.pins.seeing(held, today, map_input, findings.profile)
        origin = replace(origin, reads=reads if is_listed else None, decimal_mark=mark, pins=pins)
        reading = start.reading or replace(self.reading, declared=held)
        return Scan(start.nodes + nodes, notices, tuple(profile.names()), reading, origin, lineage=lineage)
