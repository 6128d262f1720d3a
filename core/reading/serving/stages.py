"""The stages that a raw row goes through at serving, rebuilt from a dataset's metadata.

Serving looks nothing up, so a request brings the columns that `join`, `history` and `future` added.
"""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, cast

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import number_or_nan
from shardwright.dataset.folder import REMEDY, Folder
from shardwright.dataset.manifest import ColumnRules, InputRules, JobRecord, Manifest, StepRecord
from shardwright.errors import DataError, DatasetError, UsageError, excerpt
from shardwright.schema.conform.casts import convert_column
from shardwright.schema.conform.rows import find_column
from shardwright.schema.conform.stored import overflows
from shardwright.schema.files import load_schema
from shardwright.schema.infer.resolve import with_meanings
from shardwright.schema.model import TEMPORAL, Feature, Meaning, Schema
from shardwright.steps.features import as_float64, columns_of, has_parts, with_features
from shardwright.steps.fetch import Fetch, names_files
from shardwright.steps.fitted.fittable import Columnwise, Encoding
from shardwright.steps.fitted.reuse import recorded_step
from shardwright.steps.fitted.stored_fit import Content
from shardwright.steps.joined.step import FromRequest
from shardwright.steps.map.step import RowMap
from shardwright.steps.nodes import JobStep
from shardwright.steps.own import as_job_step
from shardwright.steps.patterns import is_picked, is_read
from shardwright.steps.protocols import Step
from shardwright.steps.registry import is_own, whole_columns
from shardwright.steps.rowwise import Derive, Drop, Select
from shardwright.steps.stage import Conform, Stage
from shardwright.table import arrays, json_column, paths_to
from shardwright.table.arrays import decoded, kind_of, to_mask, value_types, with_scalars, without
from shardwright.table.rows import Hidden, Rows, with_hidden

# PostgreSQL takes a UUID in any letter case, in braces, and with or without a hyphen after each four digits.
RESPELLINGS = {  # A pattern for a value's other spellings, and what takes its place.
    "uuid": (r"(?i)^\{?" + "-?".join(["([0-9a-f]{4})"] * 8) + r"\}?$", r"\1\2-\3-\4-\5-\6\7\8"),
    "padded": (" +$", ""),
    "inet": (r"^([0-9.]+)/32$|^(.+)/128$", r"\1\2"),
}


class Given(NamedTuple):
    """The arguments of `Dataset.preprocessor`."""

    map: str | Callable[[Any], Any] | None
    steps: Sequence[Any]
    check_code: bool
    leave_out: Collection[str]


def serving_stages(folder: Folder, files: Mapping[str, Content], given: Given) -> list[Stage]:
    """Those of each job that lies between raw rows and the dataset. `files` are what their steps stored."""
    if folder.manifest is None or not folder.manifest.schema.get("features"):
        raise DatasetError(f"{folder.url} was not converted by Shardwright, so it has no preprocessor.")
    url, jobs = folder.url, folder.manifest.jobs
    mapper, *others = [job for job in jobs if job.options.keys() & {"map", "map_batches"}] or jobs[:1]
    if others:
        raise UsageError(f"Several jobs on the way to {url} had a map, and a preprocessor takes only one.")
    row_map, own_steps = _row_map(url, mapper, given), _own_steps(url, folder.manifest, given)
    chains = [list(_steps(url, job, files, own_steps)) for job in jobs]
    requested = waiting = _requested_in(steps := list(itertools.chain(*chains)))
    stages: list[Stage] = []
    for job, chain in zip(jobs, chains, strict=True):
        meanings = job.input_rules.meanings if job.input_rules else {}
        trained = _lenient(job.schema_before_steps, meanings, job)  # As it was, where no step was skipped.
        typed = with_features(trained, *waiting)
        if row_map and job is mapper:
            stages += _map_stages(row_map, waiting, stages)
        if job is jobs[0]:
            typed = replace(typed, whole=whole_columns(chain))
            stages += [Stage(Conform(typed), typed), *[Stage(Fetch(typed, ()), typed)] * names_files(typed)]
        elif job is mapper:
            stages.append(Stage(Conform(typed), typed))
        else:
            stages += _read_again(stages[-1].schema, typed)
            served = replace(with_meanings(stages[-1].schema, meanings), is_literal=typed.is_literal)
            stages[-1] = replace(stages[-1], schema=served)
        for step in chain:
            if isinstance(step, FromRequest):
                waiting = waiting[len(step.features) :]
            elif step.effects.rows not in ("fewer", "merged"):
                for part in _servable(step, trained, stages[-1].schema, [f.name for f in waiting]):
                    stages.append(Stage.of(part, stages[-1].schema))
            trained = step.schema(trained)
        _check_derived(chain, trained, stages[-1].schema, given.leave_out)
    source, made, rules = stages[0].schema, stages[-1].schema, jobs[0].input_rules or InputRules()
    # Serving still has what `pack` left out, but must not give what a blank fit makes, or a copy has lost.
    known = [feature.name for feature in trained.features]
    unwanted = _made_of_blanks(stages) | {feature.name for feature in requested}
    unwanted |= {*known} if folder.manifest.is_copy else set()
    unwanted -= {path for feature in folder.features for path in paths_to(feature.name)}
    names = dict.fromkeys(feature.name for feature in made.features if feature.name not in unwanted)
    if names and (requested or len(names) < len(made.features)):
        in_order = dict.fromkeys(name for name in known if name in names) | names
        stages.append(Stage.of(Select(list(in_order)), made))
    own = {name: each for job in jobs if job.input_rules for name, each in job.input_rules.columns.items()}
    rules = msgspec.structs.replace(rules, columns=own)
    reading = ReadRequests(source, rules=rules, needs_given=_needed(steps, stages[-1].schema))
    stages[0] = Stage(replace(reading, by_value=_used_only_by_value(stages)), source)
    return _widened(stages, folder.features)


def _made_of_blanks(stages: Sequence[Stage]) -> set[str]:
    """The served columns whose fits the dataset withholds, and all that are made of those."""
    blank: set[str] = set()
    for stage in stages:
        if isinstance(stage.operator, Encoding):
            blank |= stage.operator.fit.withheld
        elif stage.step:
            for name, sources in stage.step.effects.changes.items():
                if any(is_read(each, sources) for each in blank):
                    blank.add(name)
        else:  # A later job's schema may rename them.
            blank |= {feature.name for feature in stage.schema.features if feature.source in blank}
        blank = {feature.name for feature in stage.schema.features if is_picked(feature.name, blank)}
    return blank


def narrowed(stages: Sequence[Stage], features: Sequence[Feature]) -> list[Stage]:
    """For some of a request's columns, which include all that any step but a fitted one uses."""
    reading = cast(ReadRequests, stages[0].operator).only(features)
    kept = [Stage(reading, reading.target)]
    for step in (each.step for each in stages if each.step and not isinstance(each.step, Select | Drop)):
        schema = kept[-1].schema
        kept.append(Stage.of(_fitted_within(step, schema) or step, schema))
    return _widened(kept, stages[-1].schema.features)


def _widened(stages: Sequence[Stage], stored: Sequence[Feature]) -> list[Stage]:
    """Gives the last stage the dataset's float64 columns, which only the job's own rows could show."""
    wide = [feature.name for feature in stored if feature.type == "float64"]
    return [*stages[:-1], replace(stages[-1], schema=as_float64(stages[-1].schema, wide))]


def _check_derived(steps: list[JobStep], trained: Schema, served: Schema, absent: Collection[str]) -> None:
    derived = {name for step in steps if step.name == "derive" for name in step.settings()}
    derived -= {*absent, *(feature.name for feature in served.features)}
    if lost := [feature.name for feature in trained.features if feature.name in derived]:
        raise UsageError(
            f"A preprocessor cannot give {', '.join(map(repr, lost))}, which the job derived from what a "
            f"step makes that serving skips. Compute that yourself, and give preprocessor(leave_out={lost})."
        )


def _read_again(served: Schema, declared: Schema) -> list[Stage]:
    """What the schema of a later job left out of an earlier one's columns, or renamed, retyped or filled."""
    had, features, changed = {feature.name: feature for feature in served.features}, [], []
    whole = {key: feature for feature in served.features if has_parts(feature) for key in columns_of(feature)}
    for feature in declared.features:
        if (old := had.get(feature.source)) is None:
            # An export has a column for each key of such a feature.
            if (old := whole.get(feature.name)) and old not in features:
                features.append(old)
            continue
        if (old.name, old.type, None) != (feature.name, feature.type, feature.default) and old.type != "file":
            changed.append(old := replace(feature, shape=old.shape))
        features.append(old)
    if not changed and features == list(served.features):
        return []
    return [Stage(_ConformSome(Schema(tuple(changed))), Schema(tuple(features)))]


class _ConformSome(Conform):
    def apply(self, rows: Rows) -> Iterator[Rows]:
        for made in super().apply(rows):
            yield made if made.rejected else replace(rows, columns=rows.columns | made.columns)


def _lenient(stored: Mapping[str, Any], meanings: Mapping[str, Meaning], job: JobRecord) -> Schema:
    """A request may leave out any column, such as the label."""
    schema = with_meanings(load_schema(stored), meanings)
    features = (replace(each, required=False, parallel_to=None) for each in schema.features)
    return replace(schema, features=tuple(features), is_literal=job.input_rules is None)


def _row_map(url: str, job: JobRecord, given: Given) -> RowMap | None:
    batches, rules = "map_batches" in job.options, job.input_rules or InputRules()
    if (stored := job.options.get("map_batches" if batches else "map")) is None:
        if given.map is not None:
            raise UsageError(f"{url} was made without a map, so its preprocessor takes none.")
        return None
    name = stored.rpartition(" (")[0]
    if given.map is None:
        raise UsageError(
            f"{url} was made with the map {name}, and loading a dataset runs no code. "
            "Give that function again, as in preprocessor(map=FUNCTION)."
        )
    if not job.map_input_schema:
        raise DatasetError(
            f"An earlier release wrote {url}, without the schema of the map's input. Convert it with --force."
        )
    source = _lenient(job.map_input_schema, rules.map_meanings, job)
    row_map = replace(RowMap.load(given.map, batches), source=source)
    if given.check_code and not row_map.is_code_of(stored):
        _refuse_other_code(job, row_map.name, f"the map {name} as it made {url}")
    return row_map


def _own_steps(url: str, manifest: Manifest, given: Given) -> Iterator[JobStep]:
    records = [
        (job, record) for job in manifest.jobs for record in job.steps if is_own(record.name, record.settings)
    ]
    names, steps = [record.name for _, record in records], list(map(as_job_step, given.steps))
    is_out_of_order = any(s.name != name and s.name in names for s, name in zip(steps, names, strict=False))
    if len(names) != len(steps) or is_out_of_order:
        raise UsageError(
            f"The steps of your own that made {url} are: {', '.join(names) or 'none'}. Loading a "
            "dataset runs no code, so give just those again, in order, as in preprocessor(steps=[STEP])."
        )
    fitters = {each.step for encodings in (manifest.encodings or {}).values() for each in encodings}
    for (job, record), step in zip(records, steps, strict=True):
        # The manifest keeps nothing of the step that a fitter's `finish` returned, so that is taken on trust.
        is_finished = step.name != record.name and record.name in fitters
        if given.check_code and not (is_finished or _is_as_recorded(step, record)):
            _refuse_other_code(job, step.name, f"the step {record.name} as it made {url}")
    return iter(steps)


def _is_as_recorded(step: JobStep, record: StepRecord) -> bool:
    settings, stored = json.loads(json.dumps(step.settings())), record.settings
    if stored != settings and isinstance(stored, dict) and "fitted" in stored:  # As `Fittable` stores them.
        stored = {name: value for name, value in stored.items() if name != "fitted"}
    return step.name == record.name and stored in (settings, {"settings": settings})


def _refuse_other_code(job: JobRecord, name: str, original: str) -> NoReturn:
    # Releases up to 0.2, which wrote no input rules, hashed objects in a way that cannot be repeated.
    verdict = "is not" if job.input_rules else "cannot be shown to be"
    raise UsageError(
        f"The code of {name} {verdict} that of {original}. Give that code with the same settings, or "
        "convert again. If both give the same results, pass check_code=False."
    )


def _steps(url: str, job: JobRecord, files: Mapping[str, Content], own: Iterator[Any]) -> Iterator[JobStep]:
    def read(path: str) -> bytes:
        if job.prefix + path not in files:
            raise DatasetError(f"{url}/{job.prefix}{path} is missing. {REMEDY}")
        return files[job.prefix + path].read()

    before = Counter[str]()
    for record in job.steps:
        step = next(own) if is_own(record.name, record.settings) else recorded_step(record)
        yield step.from_stored(before[record.name], read)
        before[record.name] += 1


def _servable(step: JobStep, trained: Schema, served: Schema, waiting: Sequence[str]) -> list[JobStep]:
    """The step, less what it does with columns that a skipped step made, or turned into lists.

    It leaves alone the `waiting` columns, which the request brings for a later step.
    """
    shapes = {feature.name: feature.shape for feature in served.features}
    lacking = [feature.name for feature in trained.features if shapes.get(feature.name) != feature.shape]
    if fitted := _fitted_within(step, served):
        return [fitted]
    if isinstance(step, Select | Drop) and (lacking or waiting):
        there = [f.name for f in step.features(step.columns, trained) if f.name in shapes.keys() - {*waiting}]
        there += waiting if isinstance(step, Select) else ()
        return [type(step)(there)] if there else []
    if not any(is_read(name, used_by(step)) for name in lacking):
        return [step]
    if step.name != "derive":
        raise UsageError(
            f"The step {step.name} needs what a step makes that serving skips: {excerpt(lacking)}. "
            "For the ids of tokens, use dataset.vocabulary."
        )
    kept, replaced = {}, []
    for name, text in step.settings().items():
        if any(is_read(each, used_by(Derive({name: text}))) for each in lacking):
            lacking.append(name)
            replaced += [name] * (name in shapes)
        else:
            kept[name] = text
    return [*([Derive(kept)] if kept else ()), *([Drop(tuple(replaced))] if replaced else ())]


def _fitted_within(step: JobStep, schema: Schema) -> JobStep | None:
    """If it encodes each column by itself, the step for just those of its columns that the schema has."""
    if not (isinstance(step, Columnwise) and (fit := step.earlier.fit)):
        return None
    there = tuple(feature.name for feature in schema.features if feature.name in fit.columns)
    return replace(step, columns=there).with_earlier(fit=fit)


def used_by(step: JobStep) -> list[str]:
    return [*step.effects.inputs, *step.effects.changes]


def _requested_in(steps: Sequence[JobStep]) -> list[Feature]:
    """Raises UsageError where a request would need two columns of one name."""
    added = [(at, f) for at, step in enumerate(steps) if isinstance(step, FromRequest) for f in step.features]
    for at, feature in added:
        for step in (step for step in steps[:at] if not step.effects.is_own):
            if feature.name in (*used_by(step), *step.effects.adds):
                raise UsageError(
                    f"{step.name} uses a column {feature.name!r}, and {steps[at].name} later adds another of "
                    f"that name, so a request cannot bring both. Give {steps[at].name} a `prefix`."
                )
    return [feature for _, feature in added]


def _needed(steps: Sequence[JobStep], made: Schema) -> tuple[str, ...]:
    """Those that the result depends on, but for the labels that `future` makes.

    Raises UsageError for one whose source was encoded already, since a raw value would look just as valid.
    """
    needed, given = [], {feature.name for feature in made.features}
    for at, step in enumerate(steps):
        if isinstance(step, FromRequest) and step.name != "future":
            used = [name for later in steps[at:] if later.effects.rows != "fewer" for name in used_by(later)]
            for name in (f.name for f in step.features if f.name in given or is_read(f.name, used)):
                if fit := step.fitted.get(name):
                    raise UsageError(
                        f"{step.name} takes {name!r} from values that {fit} has encoded, so a request's "
                        f"raw value would pass unchanged. Give {step.name} the raw values, and put {fit} "
                        "after it."
                    )
                needed.append(name)
    return tuple(needed)


def _map_stages(row_map: RowMap, requested: Sequence[Feature], before: Sequence[Stage]) -> list[Stage]:
    if before:
        had = {(feature.name, len(feature.shape)) for feature in before[-1].schema.features}
        if lacking := [f.name for f in row_map.source.features if (f.name, len(f.shape)) not in had]:
            raise UsageError(f"The map needs what a step makes that serving skips: {excerpt(lacking)}.")
    source = with_features(row_map.source, *requested)
    mapping = _MapOfSome(row_map, requested) if requested else row_map
    return [Stage(Conform(source), source), Stage(mapping, row_map.schema(source))]


@dataclass(frozen=True)
class _MapOfSome(Step):
    """The job's map never saw the columns that a request brings for later steps, so they go past it."""

    row_map: RowMap
    unseen: Sequence[Feature]

    def apply(self, rows: Rows) -> Iterator[Rows]:
        keys = {name: Hidden("requested", name) for feature in self.unseen for name in columns_of(feature)}
        rows = with_hidden(rows, {key: rows.columns[name] for name, key in keys.items()})
        seen = {name: rows.columns[name] for f in self.row_map.source.features for name in columns_of(f)}
        for made in self.row_map.apply(replace(rows, columns=seen)):
            yield made.with_columns({name: made.hidden[key] for name, key in keys.items()})


@dataclass(frozen=True)
class ReadRequests(Conform):
    """The first stage, which reads a request by the rules of the job's inputs."""

    rules: InputRules = field(default_factory=InputRules)
    needs_given: tuple[str, ...] = ()  # The columns that the job took from other rows.
    by_value: frozenset[str] = frozenset()  # The texts of which only the value that they spell matters.

    def only(self, features: Sequence[Feature]) -> "ReadRequests":
        return replace(self, target=replace(self.target, features=tuple(features)))

    def apply(self, rows: Rows) -> Iterator[Rows]:
        columns = {name: _as_read(self.rules.of(name), column) for name, column in rows.columns.items()}
        for text in {f.source for f in self.target.features if f.type == "string"} & {*self.target.whole}:
            if json_column(text) in columns:  # The job read JSON text, and the request has the value itself.
                columns[text] = columns.pop(json_column(text))
        texts = (name for name in columns if kind_of(columns[name].type) == "string")
        styles = {name: style for name in texts if (style := self.rules.of(name).cells)}
        rows = replace(rows, columns=columns, cells=styles)
        for feature in self.target.features:
            if feature.type == "string" and feature.name not in self.by_value and not self.target.is_literal:
                _refuse_times(feature, columns.get(find_column(rows, feature.source) or ""))
            if is_narrow(feature) and (name := find_column(rows, feature.source)):
                typed, faults = convert_column(columns[name], rows.cells.get(name), feature, rows.notices)
                if not (faults or overflows(typed)):  # Or else the schema finds them again.
                    columns[name] = with_scalars(typed, lambda values: values.cast(pa.float32()))
                    rows.cells.pop(name, None)
        return super().apply(rows)


@functools.cache
def gaps_of(rules: ColumnRules) -> frozenset[str | float]:
    """The values that were missing in the input. A marker such as -999 may come as a number."""
    texts = [*rules.missing, *[""] * bool(rules.cells)]
    return frozenset([*texts, *(number for number in map(number_or_nan, texts) if number == number)])


def _as_read(rules: ColumnRules, column: pa.Array) -> pa.Array:
    column = _respelled(rules.spelling, column) if rules.spelling in RESPELLINGS else column
    if (kind := kind_of(column.type)) == "string":
        column = decoded(column).cast(pa.string())
        column = pc.ascii_trim(column, " \t") if rules.trims else column
    gaps = [gap for gap in gaps_of(rules) if isinstance(gap, str) == (kind == "string")]
    if not gaps or kind not in ("string", "int64", "float32"):
        return column
    compared = column if kind == "string" else decoded(column).cast(pa.float64(), safe=False)
    return without(column, to_mask(pc.is_in(compared, pa.array(gaps))))


def _respelled(kind: str, values: pa.Array) -> pa.Array:
    """As the database gave them to the job."""
    if isinstance(values.type, arrays.LIST_TYPES):
        return with_scalars(values, functools.partial(_respelled, kind))
    if isinstance(values, pa.UnionArray):  # As of a list that has both `uuid.UUID`s and texts.
        return functools.reduce(arrays.either, (_respelled(kind, each) for each in arrays.members(values)))
    if kind_of(values.type) != "string":
        return values
    (pattern, rewrite), texts = RESPELLINGS[kind], decoded(values)
    usual = pc.replace_substring_regex(texts, pattern, rewrite)
    is_uuid = kind == "uuid" and pc.match_substring_regex(texts, pattern)
    return pc.if_else(is_uuid, pc.ascii_lower(usual), usual)


def _refuse_times(feature: Feature, given: pa.Array | None) -> None:
    """A time has many spellings, and the dataset does not record which one its input had."""
    if given is None or given.null_count == len(given):
        return
    if kind := next((kind for kind, _ in value_types(given.type) if kind in TEMPORAL), None):
        raise DataError(
            f"The job read {feature.source!r} as text, and the request has a {kind}. Give the text as the "
            f"input spells it, or declare the column as {kind} in the schema and convert again."
        )


def _used_only_by_value(stages: Sequence[Stage]) -> frozenset[str]:
    """The request's columns that are not kept, and that steps take only for the values that they spell."""
    effects = [stage.step.effects for stage in stages[1:] if stage.step]
    if len(effects) < len(stages) - 1 or any(each.is_own for each in effects):
        return frozenset()
    as_text = [name for each in effects for name in Counter(each.inputs) - Counter(each.by_value)]
    as_text += [feature.name for feature in stages[-1].schema.features]
    return frozenset(f.name for f in stages[0].schema.features if not is_picked(f.name, as_text))


def is_narrow(feature: Feature) -> bool:
    """Whether the input held it as float32, to which a request's value is then rounded too."""
    return feature.meaning is not None and feature.meaning.type == "float32"
