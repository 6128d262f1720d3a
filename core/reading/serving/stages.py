"""The stages that a raw row goes through at serving, rebuilt from a dataset's metadata."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardwright.base.notices import log_notice
from shardwright.dataset.folder import REMEDY, Folder
from shardwright.dataset.manifest import InputRules, JobRecord, StepRecord
from shardwright.errors import DatasetError, UsageError, excerpt
from shardwright.reading.serving.requested import around_map, needed, requested_in
from shardwright.reading.serving.requests import ReadRequests
from shardwright.reading.serving.routes import is_among, is_columnwise, used_by, within
from shardwright.schema.files.schema_file import load_schema
from shardwright.schema.infer.meanings import with_meanings
from shardwright.schema.model import Meaning, Schema
from shardwright.steps.conform import Conform
from shardwright.steps.features import as_float64, with_features
from shardwright.steps.fetch.step import Fetch, names_files
from shardwright.steps.fitted.stored_fit import Content
from shardwright.steps.joined.step import FromRequest
from shardwright.steps.map.step import RowMap
from shardwright.steps.nodes import Context, JobStep
from shardwright.steps.options import whole_columns
from shardwright.steps.own import as_job_step
from shardwright.steps.registry import STEPS, step_class
from shardwright.steps.rowwise.select import Drop, Select
from shardwright.steps.stage import Stage
from shardwright.table.rows import Rows

Function = str | Callable[[Any], Any]


def serving_stages(
    folder: Folder,
    files: Mapping[str, Content],
    function: Function | None,
    own_steps: Sequence[Any],
    check_map: bool,
) -> list[Stage]:
    """Those of each job that lies between raw rows and the dataset. `files` are what their steps stored."""
    if folder.manifest is None or not folder.manifest.schema.get("features"):
        raise DatasetError(f"{folder.url} was not converted by Shardwright, so it has no preprocessor.")
    jobs = folder.manifest.jobs
    rules = jobs[0].input_rules or InputRules()
    mapper, *others = [job for job in jobs if job.options.keys() & {"map", "map_batches"}] or jobs[:1]
    if others:
        raise UsageError(
            f"Several jobs on the way to {folder.url} had a map, and a preprocessor takes only one."
        )
    mapping, handed = (
        _map_stages(folder.url, mapper, function, check_map),
        _handed(folder.url, jobs, own_steps),
    )
    chains = [list(_steps(folder.url, job, files, handed)) for job in jobs]
    requested = waiting = requested_in(steps := list(itertools.chain(*chains)))
    stages = around_map(mapping, requested) if mapper is jobs[0] else []
    for job, chain in zip(jobs, chains, strict=True):
        meanings = job.input_rules.meanings if job.input_rules else {}
        trained = _lenient(job.schema_before_steps, meanings, job)  # As it was, where no step was skipped.
        typed = with_features(trained, *waiting)
        if job is jobs[0]:
            typed = dataclasses.replace(typed, whole=whole_columns(chain))
            stages.append(Stage(Conform(typed) if stages else ReadRequests(typed, rules=rules), typed))
            stages += [Stage(Fetch(typed, ()), typed)] * names_files(typed)
        elif job is mapper:
            _check_served(mapping[0].schema, stages[-1].schema)
            typing = Stage(Conform(mapping[0].schema), mapping[0].schema)
            stages += [*around_map([typing, mapping[1]], waiting), Stage(Conform(typed), typed)]
        else:
            stages += _read_again(stages[-1].schema, typed)
            served = dataclasses.replace(
                with_meanings(stages[-1].schema, meanings), is_literal=typed.is_literal
            )
            stages[-1] = dataclasses.replace(stages[-1], schema=served)
        for step in chain:
            if isinstance(step, FromRequest):
                waiting = waiting[len(step.features) :]
            elif step.effects.rows not in ("fewer", "merged"):
                for part in _servable(step, trained, stages[-1].schema, [f.name for f in waiting]):
                    stages.append(Stage.of(part, Context(stages[-1].schema)))
            trained = step.schema(trained)
    if requested:
        made, source = stages[-1].schema, stages[0].schema
        in_order = [f.name for f in trained.features if any(each.name == f.name for each in made.features)]
        stages.append(Stage.of(Select(in_order), Context(made)))
        stages[0] = Stage(ReadRequests(source, rules=rules, needs_given=needed(steps, made)), source)
    # Only the job's rows could tell which derived numbers need float64.
    wide = [f.name for f in load_schema(folder.manifest.schema).features if f.type == "float64"]
    return [*stages[:-1], dataclasses.replace(stages[-1], schema=as_float64(stages[-1].schema, wide))]


def _check_served(map_input: Schema, served: Schema) -> None:
    shapes = {feature.name: len(feature.shape) for feature in served.features}
    if lacking := [f.name for f in map_input.features if shapes.get(f.name) != len(f.shape)]:
        raise UsageError(f"The map needs what a step makes that serving skips: {excerpt(lacking)}.")


def _read_again(served: Schema, declared: Schema) -> list[Stage]:
    """What the schema of a later job left out of an earlier one's columns, or renamed, retyped or filled."""
    had, features, changed = {feature.name: feature for feature in served.features}, [], []
    for feature in declared.features:
        if (old := had.get(feature.source)) is None:
            continue
        if (old.name, old.type, None) != (feature.name, feature.type, feature.default) and old.type != "file":
            changed.append(old := dataclasses.replace(feature, shape=old.shape))
        features.append(old)
    if not changed and features == list(served.features):
        return []
    return [Stage(_ConformSome(Schema(tuple(changed))), Schema(tuple(features)))]


class _ConformSome(Conform):
    def apply(self, rows: Rows) -> Iterator[Rows]:
        for made in super().apply(rows):
            yield made if made.rejected else dataclasses.replace(rows, columns=rows.columns | made.columns)


def _lenient(stored: Mapping[str, Any], meanings: Mapping[str, Meaning], job: JobRecord) -> Schema:
    """A request may leave out any column, such as the label."""
    schema = with_meanings(load_schema(stored), meanings)
    features = (dataclasses.replace(each, required=False, parallel_to=None) for each in schema.features)
    return dataclasses.replace(schema, features=tuple(features), is_literal=job.input_rules is None)


def _map_stages(url: str, job: JobRecord, function: Function | None, check_map: bool) -> list[Stage]:
    batches, rules = "map_batches" in job.options, job.input_rules or InputRules()
    stored = job.options.get("map_batches" if batches else "map")
    if stored is None:
        if function is not None:
            raise UsageError(f"{url} was made without a map, so its preprocessor takes none.")
        return []
    name = stored.rpartition(" (")[0]
    if function is None:
        raise UsageError(
            f"{url} was made with the map {name}, and loading a dataset runs no code. "
            "Give that function again, as in preprocessor(map=FUNCTION)."
        )
    if not job.map_input_schema:
        raise DatasetError(
            f"An earlier release wrote {url}, without the schema of the map's input. Convert it with --force."
        )
    row_map, source = RowMap.load(function, batches), _lenient(job.map_input_schema, rules.map_meanings, job)
    if check_map and not row_map.is_code_of(stored):
        if job.input_rules:  # Earlier releases hashed code in a way that is gone, so theirs proves nothing.
            raise UsageError(
                f"The code of {row_map.name} is not that of the map {name} as it made {url}. Give that "
                "code, or convert again. If both give the same results, pass check_map=False."
            )
        log_notice(f"The code of {row_map.name} may differ from that of the map {name} as it made {url}.")
    row_map = dataclasses.replace(row_map, source=source)
    return [Stage(ReadRequests(source, rules=rules), source), Stage(row_map, row_map.schema(source))]


def _handed(url: str, jobs: Sequence[JobRecord], own_steps: Sequence[Any]) -> Iterator[JobStep]:
    wanted = [record.name for job in jobs for record in job.steps if _is_own(record)]
    if len(wanted) != len(own_steps):
        raise UsageError(
            f"The steps of your own that made {url} are: {', '.join(wanted) or 'none'}. Loading a "
            "dataset runs no code, so give just those again, in order, as in preprocessor(steps=[STEP])."
        )
    return map(as_job_step, own_steps)


def _steps(
    url: str, job: JobRecord, files: Mapping[str, Content], handed: Iterator[JobStep]
) -> Iterator[JobStep]:
    @functools.cache
    def read(path: str) -> bytes:
        if job.prefix + path not in files:
            raise DatasetError(f"{url}/{job.prefix}{path} is missing. {REMEDY}")
        return files[job.prefix + path].read()

    before = Counter[str]()
    for record in job.steps:
        kind = next(handed) if _is_own(record) else step_class(record.name)
        yield kind.from_stored(record.settings, before[record.name], read)
        before[record.name] += 1


def _is_own(record: StepRecord) -> bool:
    is_code = isinstance(record.settings, dict) and record.settings.keys() - {"fitted"} == {"code"}
    return record.name not in STEPS or (is_code and record.name != "derive")


def _servable(step: JobStep, trained: Schema, served: Schema, waiting: Sequence[str]) -> list[JobStep]:
    """The step, less what it does with columns that a skipped step made, or turned into lists.

    It leaves alone the `waiting` columns, which the request brings for a later step.
    """
    shapes = {feature.name: feature.shape for feature in served.features}
    lacking = [feature.name for feature in trained.features if shapes.get(feature.name) != feature.shape]
    if is_columnwise(step):
        return [within(step, served)]
    if isinstance(step, Select | Drop) and (lacking or waiting):
        there = [f.name for f in step.features(step.columns, trained) if f.name in shapes.keys() - {*waiting}]
        there += waiting if isinstance(step, Select) else ()
        return [type(step)(there)] if there else []
    if not any(is_among(name, used_by(step)) for name in lacking):
        return [step]
    if step.name != "derive":
        raise UsageError(
            f"The step {step.name} needs what a step makes that serving skips: {excerpt(lacking)}. "
            "For the ids of tokens, use dataset.vocabulary."
        )
    kept, replaced, derive = {}, [], step_class("derive").from_settings
    for name, text in step.settings().items():
        if any(is_among(each, used_by(derive({name: text}))) for each in lacking):
            log_notice(f"The preprocessor leaves out {name!r}, which is derived from what serving skips.")
            lacking.append(name)
            replaced += [name] * (name in shapes)
        else:
            kept[name] = text
    return [*([derive(kept)] if kept else ()), *([Drop(tuple(replaced))] if replaced else ())]
