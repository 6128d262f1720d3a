"""Fitting once and applying again: another dataset's fit, or the one that a dated job has pinned."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TypeGuard, cast

import msgspec

from shardwright import storage
from shardwright.dataset import layout
from shardwright.dataset.manifest import Basis, JobRecord, Manifest, StepRecord, parse_manifest, parse_stored
from shardwright.errors import DatasetError, RacedError, UsageError, excerpt
from shardwright.steps.fitted.fittable import Columnwise, FitStep, Fittable
from shardwright.steps.fitted.stored_fit import Content, StoredFit
from shardwright.steps.fitted.tokens import from_lines
from shardwright.steps.fitted.vocabulary import Vocabulary, grown
from shardwright.steps.nodes import JobStep, numbered
from shardwright.steps.registry import is_own, step_class
from shardwright.steps.stage import Stage
from shardwright.storage import read_or_none
from shardwright.storage.dated import Pattern
from shardwright.storage.lock import lock_beside


def with_fit_of(location: str, steps: Sequence[JobStep]) -> tuple[JobStep, ...]:
    """The steps, with each fitter holding what the one in its place fitted in that dataset."""
    folder = storage.normalize(location)
    if (manifest := _manifest_in(folder)) is None:
        raise UsageError(f"--fitted: there is no dataset in {folder}.")
    # Where it was made of another dataset, it has the fits of that one's job too.
    stored = {path: job for job in manifest.jobs for path in _fit_paths(job, manifest)}
    newest = next((job for job in reversed(manifest.jobs) if job in stored.values()), manifest.jobs[-1])
    found = list(steps or _only_columnwise(newest))
    if not (fitters := list(_fitters(found, "--fitted cannot use it again"))):
        theirs = ", ".join(record.name for record in newest.steps)
        advice = f"Give it the steps of {folder} too: {theirs}." if stored else f"Nor has {folder}."
        raise UsageError(f"--fitted: this job has no step that fits anything. {advice}")
    for number, step, path in fitters:
        if (job := stored.get(path)) is None:
            raise UsageError(
                f"--fitted: {folder} holds no fit for this job's step {step.name}. "
                "Give both jobs the same steps, in the same order."
            )
        found[number] = _from_dataset(step.with_earlier(job=job), folder, manifest, job, path)
    return tuple(found)


def with_pinned_fit(output: Pattern, steps: Sequence[JobStep], day: str | None) -> tuple[JobStep, ...]:
    """The steps of a dated job. Those that have no pinned fit yet will pin theirs, unless `day` is None.

    A fit of another dataset is left as it is, but where it grows, the days must share what they add to it.
    """
    folder, found = storage.join(output.root, f"{output.slug}.fit"), list(steps)
    for number, step, path in _fitters(steps, "each day of this dated job would get another one"):
        if step.earlier.fit and not step.grow:
            continue
        found[number] = step = step.with_earlier(pin=folder, day=day)
        if (data := read_or_none(storage.join(folder, path))) is None:
            continue
        step, name = _loaded(step, data, folder, path), storage.basename(path)
        if day and step.grow and (data := read_or_none(url := storage.join(folder, "days", day, name))):
            step = step.with_earlier(used=StoredFit.parse(data, url, str))
        data = read_or_none(url := storage.join(folder, "bases", name)) or b"{}"
        found[number] = step.with_earlier(basis=parse_stored(data, url, dict[str, Basis]))
    return tuple(found)


def with_replaced_fit(folder: str, steps: Sequence[JobStep]) -> tuple[JobStep, ...]:
    """The steps of a dated job with one output for all days, whose dataset is the pin of those that grow."""
    found, manifest = list(steps), _manifest_in(folder) if any(map(grows, steps)) else None
    for number, (step, nth) in enumerate(numbered(steps)):
        if grows(step):
            found[number] = pinned = step.with_earlier(pin=folder)
            if manifest and (path := step.fit_path(nth)) in _fit_paths(job := manifest.jobs[-1], manifest):
                found[number] = _from_dataset(pinned, folder, manifest, job, path)
    return tuple(found)


def _manifest_in(folder: str) -> Manifest | None:
    data = read_or_none(url := storage.join(folder, layout.MANIFEST))
    return None if data is None else parse_manifest(data, url)


def _fit_paths(job: JobRecord, manifest: Manifest) -> list[str]:
    """Of the fits that the dataset has of that job, without the job's prefix."""
    files, counts = {file.path for file in manifest.side_files}, Counter(each.name for each in job.steps)
    places = ((name, nth) for name, count in counts.items() for nth in range(count))
    paths = (layout.fit_path(name, nth, is_own) for name, nth in places for is_own in (False, True))
    return [path for path in paths if job.prefix + path in files]


def _from_dataset(step: Fittable, folder: str, manifest: Manifest, job: JobRecord, path: str) -> Fittable:
    file = next(file for file in manifest.side_files if file.path == job.prefix + path)
    data = Content(storage.join(folder, file.path), file.checksum).read()
    step = _loaded(step, data, storage.join(folder, job.prefix).rstrip("/"), path)
    return step.with_earlier(basis=job.fit_bases.get(path, {}))


def grows(step: JobStep) -> TypeGuard[Fittable]:
    return isinstance(step, Fittable) and step.grow


def keeping_fits(steps: Sequence[JobStep]) -> Iterator[JobStep]:
    """For --keep-fit: each fit forgets which steps made its columns, so that a change to those passes."""
    for step in steps:
        if isinstance(step, Fittable):
            basis = {name: Basis(unknown=each.unknown) for name, each in step.earlier.basis.items()}
            step = step.with_earlier(basis=basis)
        yield step


def pin_fits(stages: Sequence[Stage], bases: Mapping[str, Mapping[str, Basis]]) -> None:
    """Pin what this run has fitted or added. Other days may be doing the same at this moment.

    Where another day took the same ids for other tokens, this day's tokens go after those, and it must run
    again. Nothing can then get in its way, and no day adds a token before it has passed its bounds.
    """
    fits = [stage.operator for stage in stages if isinstance(stage.operator, FitStep)]
    if not (new := [fitted for fitted in fits if _adds_to_pin(fitted.owner, bases.get(fitted.path, {}))]):
        return
    folder, files, has_lost = cast(str, new[0].owner.earlier.pin), dict[str, bytes](), False
    raced = RacedError(f"Another run has just pinned its fit in {folder}. Run this one again.")
    with lock_beside(folder) as lock:
        for fitted in new:
            step, earlier = fitted.owner, fitted.owner.earlier
            data = read_or_none(url := storage.join(folder, fitted.path))
            pinned = ours = fitted.fit
            now = None if data is None else StoredFit.parse(data, url, partial(storage.join, folder))
            if now and step.grow and _may_join(now, ours):
                pinned, ours = _reconciled(now, ours, cast(Vocabulary, step).max_size)
                has_lost |= ours is not fitted.fit
            elif now and now.checksum != ours.checksum:
                raise raced
            name, basis = storage.basename(url), {**earlier.basis, **bases[fitted.path]}
            if now is None or (earlier.origin == folder and basis != earlier.basis):
                files[storage.join(folder, "bases", name)] = msgspec.json.format(msgspec.json.encode(basis))
            # Tokens go first. Until the figures follow, readers pass over those that are new.
            for path, content in pinned.contents.items():
                if now is None or content is not now.contents.get(path):
                    files[storage.join(folder, path)] = content.read()
            if now is None or pinned.checksum != now.checksum:
                files[url] = pinned.to_json()
            if step.grow:
                files[storage.join(folder, "days", cast(str, earlier.day), name)] = ours.to_json()
        for url, data in files.items():
            lock.check()
            storage.store_for(url).write_bytes(url, data)
    if has_lost:
        raise raced


def _adds_to_pin(step: Fittable, basis: Mapping[str, Basis]) -> bool:
    earlier = step.earlier
    is_pinned = earlier.origin == earlier.pin and basis.items() <= earlier.basis.items()
    return bool(earlier.day) and (step.grow or not is_pinned)


def differences_from_pin(steps: Sequence[JobStep], folder: str) -> list[str]:
    """Why a day's dataset is stale although its job and its input are the same."""
    for step, nth in numbered(steps):
        if isinstance(step, Fittable) and (earlier := step.earlier).pin and earlier.fit:
            url, must_agree = storage.join(folder, step.fit_path(nth)), earlier.day or not step.grow
            if must_agree and not _is_part_of(read_or_none(url), earlier.used or earlier.fit):
                return [f"its fit is not the one pinned in {earlier.pin}"]
    return []


def _is_part_of(data: bytes | None, pinned: StoredFit) -> bool:
    try:
        stored = StoredFit.parse(data or b"", "", str)
    except DatasetError:
        return False
    is_alike = all(stored.digest_of(name) == pinned.digest_of(name) for name in stored.columns)
    return is_alike and stored.summary == pinned.summary


def _is_prefix(first: StoredFit, second: StoredFit) -> bool:
    """Whether the second's vocabularies start with the first's, in the columns that both have."""
    files = {(f["file"], second.columns[n]["file"]) for n, f in first.columns.items() if n in second.columns}
    return all(second.contents[b].read().startswith(first.contents[a].read()) for a, b in files)


def _may_join(pinned: StoredFit, ours: StoredFit) -> bool:
    """False where another day has just given a new column's file to another column."""
    return all(
        pinned.columns[name]["file"] == figures["file"]
        if name in pinned.columns
        else figures["file"] not in pinned.contents or ours.settings.get("shared")
        for name, figures in ours.columns.items()
    )


def _reconciled(pinned: StoredFit, ours: StoredFit, most: int | None) -> tuple[StoredFit, StoredFit]:
    """The pin with our tokens, and what we must use. That is not `ours` where another day took our ids."""
    files = {each["file"]: each for each in pinned.columns.values()}
    new = {name: files.get(f["file"], f) for name, f in ours.columns.items() if name not in pinned.columns}
    pinned = StoredFit(ours.settings, pinned.columns | new, {**ours.contents, **pinned.contents})
    for path, content in ours.contents.items():
        if content.checksum == pinned.contents[path].checksum:
            continue
        theirs, mine = pinned.contents[path].read(), content.read()
        if mine.startswith(theirs):
            pinned = pinned.with_file(path, Content(mine, content.checksum), ours.figure(path, "size"), 0)
        elif not theirs.startswith(mine):
            pinned = grown(pinned, path, from_lines(mine), most, None, None)
            size, added = pinned.figure(path, "size"), pinned.figure(path, "added")
            ours = ours.with_file(path, pinned.contents[path], size, added)
    return pinned, ours


def _fitters(steps: Sequence[JobStep], harm: str) -> Iterator[tuple[int, Fittable, str]]:
    """Those that have something to fit, each with its place and the path of its fit."""
    for number, (step, nth) in enumerate(numbered(steps)):
        if isinstance(step, Fittable) and step.needs_fitting:
            if step.why_unstorable:
                raise step.refusal(f"its fit cannot be stored, so {harm}. {step.why_unstorable}")
            yield number, step, step.fit_path(nth)


def recorded_step(record: StepRecord) -> JobStep:
    """One of ours with its settings alone, and none of the files that it stored."""
    settings = record.settings
    if isinstance(settings, dict) and record.name != "derive":
        settings = {name: value for name, value in settings.items() if name not in ("fitted", "sha256")}
    return step_class(record.name).from_settings(settings)


def _only_columnwise(job: JobRecord) -> list[JobStep]:
    """A dataset's steps, where its fit is all there is to them."""
    if job.map_input_schema or any(is_own(record.name, record.settings) for record in job.steps):
        return []
    steps = [recorded_step(record) for record in job.steps]
    return steps if all(isinstance(step, Columnwise) for step in steps) else []


def _loaded(step: Fittable, data: bytes, folder: str, path: str) -> Fittable:
    """The step with this fit. If it has one from --fitted already, this one must have grown from that."""
    fit = StoredFit.parse(data, storage.join(folder, path), partial(storage.join, folder))
    settings, given = step.fit_settings(), step.earlier
    if step.lasting_settings(fit.settings) != step.lasting_settings(settings):
        raise step.refusal(
            f"the fit in {folder} was made with the settings {excerpt(fit.settings)}, and this job has "
            f"{excerpt(settings)}. Make them the same, or {given.how_to_refit}."
        )
    fit = fit.only(fit.columns.keys() - fit.withheld)
    if given.fit and not _is_prefix(given.fit, fit):
        raise step.refusal(
            f"the vocabulary in {given.pin} did not grow from the one in {given.origin}. Leave out "
            "--fitted, or delete that folder and run every day again with --force."
        )
    return step.with_earlier(fit=fit, origin=folder)
