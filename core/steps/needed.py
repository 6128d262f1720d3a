"""Which columns a dataset's own were made of, and keeping what tells of the others out of its folder.

A fit holds values, and the keys of JSON objects may be data. A dataset stores them only where serving its
columns needs them. In their place it stores blanks, so that every step still finds columns of the right type.
"""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from msgspec import UNSET
from msgspec.structs import replace

from shardwright.base.options import texts_in
from shardwright.dataset.manifest import JobRecord, Manifest, StepRecord, parse_stored
from shardwright.schema.files import load_schema
from shardwright.schema.model import Feature, Meaning, Schema
from shardwright.steps.fitted.fittable import Columnwise
from shardwright.steps.fitted.lineage import Lineage
from shardwright.steps.fitted.reuse import recorded_step
from shardwright.steps.fitted.stored_fit import Content, Figures, StoredFit
from shardwright.steps.fitted.vocabulary import Vocabulary
from shardwright.steps.joined.step import Added, Joining, OtherTable
from shardwright.steps.nodes import Effects, JobStep, numbered, sources_of
from shardwright.steps.patterns import is_picked, is_read, picked_names
from shardwright.steps.registry import is_own
from shardwright.steps.rowwise import Drop, Select
from shardwright.steps.stage import Stage
from shardwright.table import paths_to

ANY_KEY = "<key>"
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")


def refuse_unused_fits(stages: Sequence[Stage]) -> None:
    """Fitting a column that makes no difference is a mistake, and a pin would keep its values."""
    served = deciding = {feature.name for feature in stages[-1].schema.features}
    for before, stage in reversed(list(itertools.pairwise(stages))):
        if (step := stage.step) is None:
            continue
        if isinstance(step, Columnwise) and step.needs_fitting:
            # A fit that only filters rows is not stored, so it would leave the next run nothing to grow.
            needed, names = served if step.grow else deciding, step.keys(before.schema)
            unused = [name for name in names if name not in needed]
            if unused and not (isinstance(step, Vocabulary) and step.shared and needed & names.keys()):
                raise step.refusal(
                    f"the job leaves out {unused[0]!r}, but the stored fit would hold its values. Leave it "
                    f"out of `columns`, or drop it before {step.name}."
                )
        served = _needed_before(step, served, before.schema)
        deciding = _needed_before(step, deciding, before.schema, step.effects.reads)


def is_unread_key(steps: Sequence[JobStep], deciding: Sequence[str], name: str) -> bool:
    """Whether it is an object's key that a step leaves out unread, and that is not `deciding` the splits."""
    if "/" not in name or is_read(name, deciding):
        return False
    for step in steps:
        effects = step.effects
        if isinstance(step, Select | Drop):
            if (name in step.columns or is_picked(name, step.columns)) == isinstance(step, Drop):
                return True
        elif effects.is_encoding and not effects.is_own:  # It changes each column in its place.
            continue
        elif is_read(name, effects.inputs) or name.casefold() in map(str.casefold, effects.compares):
            break
        elif "*" in effects.changes:  # It makes all columns anew, as `pack` does.
            return True
    return False


def is_unjoined_key(steps: Sequence[JobStep], deciding: Sequence[str], places: list[int], name: str) -> bool:
    """The same for a column of another table, which the steps in these places read."""
    for at in places:
        step = cast(Joining, steps[at])
        filtering = [n for each in cast(OtherTable, step.table).steps for n in each.effects.inputs]
        if is_read(name, [*step.by.values(), *step.their_times, *filtering]):
            return False
        is_added = is_read(name, step.sources_of([*step.effects.adds, *step.effects.changes]))
        is_lost = step.name == "join" and is_unread_key(steps[at + 1 :], deciding, (step.prefix or "") + name)
        if is_added and not is_lost:
            return False
    return "/" in name


def without_left_out(manifest: Manifest, files: Mapping[str, Content]) -> tuple[Manifest, dict[str, Content]]:
    """The manifest and the files of its steps, with blanks for all that its columns cannot depend on."""
    jobs, files = manifest.jobs, dict(files)
    chains = [(job, list(numbered([_step_of(record) for record in job.steps]))) for job in jobs]
    steps = [step for _, chain in chains for step, _ in chain]
    names = [name for job in jobs for name in job.schema_before_steps["features"]]
    names += (name for step in steps for name in (*step.effects.changes, *step.effects.adds))
    joins = ((job, step, nth) for job, chain in chains for step, nth in chain if isinstance(step, Joining))
    paths = (job.prefix + step.stored_path(nth) for job, step, nth in joins)
    joined = {path: parse_stored(files[path].read(), path, Added) for path in paths if path in files}
    names += (name for added in joined.values() for name in added.schema["features"])
    names += manifest.schema["features"]
    everything = Schema(tuple(Feature(name, "string") for name in dict.fromkeys(names)))
    # A column from another table may have the very vocabulary of one that is left out.
    in_use = {each.figures.get("file") for chain in (manifest.encodings or {}).values() for each in chain}

    needed, unneeded, fitted = set(manifest.schema["features"]), set(names), set[str]()
    fits: dict[str, StoredFit] = {}
    if manifest.is_copy:  # An export has a column for each key of a weighted feature.
        needed = {path for name in needed for path in paths_to(name)}
    for job, chain in reversed(chains):
        for step, nth in reversed(chain):
            unneeded -= needed
            if isinstance(step, Columnwise) and (path := job.prefix + step.fit_path(nth)) in files:
                fit = StoredFit.parse(files[path].read(), path, str)
                if gone := fit.columns.keys() - needed:
                    kept = [name for name in fit.contents if job.prefix + name in in_use]
                    less = fits[path] = fit.withholding(gone, kept) if step.needs_fitting else fit
                    files |= {job.prefix + n: c for n, c in less.contents.items() if c != fit.contents[n]}
                if step.needs_fitting and job is jobs[-1] and not manifest.is_copy:
                    fitted.update(fit.columns)  # They decide something, and a pin is compared by their names.
            needed = _needed_before(step, needed, everything)
        unneeded -= needed
        needed = needed if job is jobs[0] else _read_by(job, needed, everything)
    blanks = _Blanks(manifest, steps, unneeded - fitted)
    files |= {path: Content.of(blanks.in_fit(fit).to_json()) for path, fit in fits.items()}
    for path, added in joined.items():
        schema, meanings = blanks.in_schema(added.schema, added.meanings)
        encoded = {name: step for name, step in added.fitted.items() if name in schema["features"]}
        files[path] = Content.of(Added(schema, meanings, encoded).to_json())
    return blanks.in_manifest(manifest) if unneeded else manifest, files


def lineage_of_only(names: Collection[str], lineage: Lineage, manifest: Manifest) -> Lineage:
    """For an export of these columns alone. It is what a copy of them would store."""
    lineage = dataclasses.replace(lineage, columns={n: e for n, e in lineage.columns.items() if n in names})
    encodings, jobs, files = lineage.stored_beside({})
    copy = replace(manifest, steps=[], options={}, schema_before_steps=UNSET, earlier_jobs=jobs)
    copy = replace(copy, schema={"features": dict.fromkeys(names, "string")}, encodings=encodings)
    copy, files = without_left_out(copy, files)
    return dataclasses.replace(lineage, jobs=copy.jobs, files=files)


def _needed_before(step: JobStep, needed: set[str], schema: Schema, also: Sequence[str] = ()) -> set[str]:
    """Those of the schema's columns of which the step makes the `needed` ones, or that `also` names."""
    effects = step.effects
    if isinstance(step, Select):
        return {name for name in needed if name in step.columns or is_picked(name, step.columns)}
    if isinstance(step, Drop):
        return needed - {name for pattern in step.columns for name in picked_names(pattern, schema)}
    if effects.is_encoding and not effects.is_own:
        return needed
    read = [*also, *(effects.reads if effects.is_own else sources_of(list(needed), [effects])[len(needed) :])]
    unchanged = needed - effects.changes.keys() if effects.derives else needed
    return unchanged | {feature.name for feature in schema.features if is_read(feature.name, read)}


def _read_by(job: JobRecord, needed: set[str], earlier: Schema) -> set[str]:
    """The earlier job's columns of which it makes the `needed` ones. A map may use all that it gets."""
    features = load_schema(job.map_input_schema or job.schema_before_steps).features
    used = (feature for feature in features if job.map_input_schema or feature.name in needed)
    read = {path for feature in used for name in feature.sources for path in paths_to(name.casefold())}
    return {feature.name for feature in earlier.features if feature.name.casefold() in read}


@dataclasses.dataclass(frozen=True)
class _UsersCode(JobStep):
    needs: Sequence[str]

    @property
    def effects(self) -> Effects:
        return Effects(reads=self.needs, is_own=True)


def _step_of(record: StepRecord) -> JobStep:
    if record.needs is not UNSET:
        return _UsersCode(record.needs)
    return _UsersCode(["*"]) if is_own(record.name, record.settings) else recorded_step(record)


class _Blanks:
    """Puts stand-ins for the unneeded keys of objects, and takes out unneeded categories and classes."""

    def __init__(self, manifest: Manifest, steps: Sequence[JobStep], unneeded: set[str]) -> None:
        settings = [
            [job.options.get("schema"), *(each.settings for each in job.steps)] for job in manifest.jobs
        ]
        read = {name.casefold() for step in steps for name in step.effects.inputs}
        patterns = dict.fromkeys(sorted({*map(str.casefold, texts_in(settings)), *read}))
        keys = (name for name in unneeded if "/" in name and name.casefold() not in patterns)
        self._stand_ins = {name: _stand_in(name, patterns) for name in keys}
        self._unread = {name for name in unneeded if name.casefold() not in read}

    def in_schema(
        self, schema: dict[str, Any], meanings: Mapping[str, Meaning]
    ) -> tuple[dict[str, Any], dict[str, Meaning]]:
        features: dict[str, Any] = {}
        for name, entry in schema["features"].items():
            if isinstance(entry, dict) and entry.get("parallel_to") in self._stand_ins:
                entry = {setting: value for setting, value in entry.items() if setting != "parallel_to"}
            if isinstance(entry, dict) and "names" in entry and name in self._unread:
                entry = {"type": "string"} | {key: entry[key] for key in ("shape", "column") if key in entry}
            features.setdefault(self._stand_ins.get(name, name), entry)
        kept = {n: m for n, m in meanings.items() if n in features and not (m.order and n in self._unread)}
        return schema | {"features": features}, kept

    def in_fit(self, fit: StoredFit) -> StoredFit:
        columns: dict[str, Figures] = {}
        for name, figures in fit.columns.items():
            columns.setdefault(self._stand_ins.get(name, name), figures)
        return StoredFit(fit.settings, columns)

    def in_manifest(self, manifest: Manifest) -> Manifest:
        manifest = replace(manifest, notices=with_stand_ins(manifest.notices, self._stand_ins))
        if manifest.earlier_jobs:
            manifest = replace(manifest, earlier_jobs=list(map(self._in_job, manifest.earlier_jobs)))
        if not manifest.schema_before_steps:
            return manifest
        own = self._in_job(manifest.jobs[-1])
        return replace(manifest, schema_before_steps=own.schema_before_steps, input_rules=own.input_rules)

    def _in_job(self, job: JobRecord) -> JobRecord:
        rules = job.input_rules
        schema, meanings = self.in_schema(job.schema_before_steps, rules.meanings if rules else {})
        declared, keys = job.options.get("schema"), set(map(str.casefold, self._stand_ins))
        columns = {name: each for name, each in rules.columns.items() if name not in keys} if rules else {}
        return replace(
            job,
            options=job.options | ({"schema": self.in_schema(declared, {})[0]} if declared else {}),
            schema_before_steps=schema,
            input_rules=rules and replace(rules, meanings=meanings, columns=columns),
            steps=[replace(step, counts={}, remarks=[]) for step in job.steps],  # They name its columns.
            fit_bases={
                path: {name: basis for name, basis in bases.items() if name not in self._stand_ins}
                for path, bases in job.fit_bases.items()
            },
        )


def with_stand_ins(notices: Iterable[str], stand_ins: Mapping[str, str]) -> list[str]:
    quoted = {repr(name): repr(stand_in) for name, stand_in in stand_ins.items()}
    lines = (_QUOTED.sub(lambda name: quoted.get(name[0], name[0]), line) for line in notices)
    return list(dict.fromkeys(lines))


def _stand_in(name: str, patterns: Collection[str]) -> str:
    """A name that tells no more than the patterns do, and that just the same of them pick."""

    def picking(name: str) -> list[str]:
        return [pattern for pattern in patterns if is_picked(name, [pattern])]

    own = picking(name)
    spelled = [pattern.replace("*", ANY_KEY).replace("?", "_") for pattern in own]
    objects = [name.partition("/")[0], *spelled]
    candidates = (*(f"{each}/{ANY_KEY}" for each in objects), *(each for each in spelled if "/" in each))
    return next((each for each in candidates if picking(each) == own), name)
