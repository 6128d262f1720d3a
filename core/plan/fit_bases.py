"""What each fit takes for granted: how its columns were made, and how many of their values were unknown."""

from collections.abc import Iterator, Mapping, Sequence

from shardwright.dataset.manifest import Basis
from shardwright.errors import excerpt
from shardwright.plan.scan import Scan
from shardwright.schema.model import Feature, Schema
from shardwright.steps.fitted.fittable import FitStep, Fittable
from shardwright.steps.fitted.lineage import VOCABULARY
from shardwright.steps.fitted.vocabulary import unknown_shares
from shardwright.steps.patterns import is_picked, picked_names
from shardwright.steps.stage import Stage

_KINDS = {**dict.fromkeys(("int64", "float32", "float64"), "number"), "string": "text", "bytes": "text"}


def check_fit_bases(scan: Scan) -> None:
    """Refuses to apply an earlier fit to values that are made in another way than those it saw."""
    if not any(isinstance(stage.step, Fittable) and stage.step.earlier.basis for stage in scan.stages):
        return
    for stage, made in _fitted_columns(scan):
        if isinstance(step := stage.step, Fittable):
            for name, now in made.items():
                if (then := step.earlier.basis.get(name, Basis()).made_by) not in (None, now):
                    raise step.refusal(
                        f"the fit in {step.earlier.origin} saw other values of {name!r}. They came from "
                        f"{_only_in(then or [], now)}, and now come from {_only_in(now, then or [])}. Undo "
                        f"that, or {step.earlier.how_to_refit}. If they mean the same, give --keep-fit."
                    )


def fit_bases(scan: Scan, counts: Mapping[int, Mapping[str, int]]) -> dict[str, dict[str, Basis]]:
    """By each fit's path. What an earlier fit leaves unsaid, it takes from this run."""
    bases: dict[str, dict[str, Basis]] = {}
    for stage, made in _fitted_columns(scan):
        if isinstance(stage.operator, FitStep) and stage.operator.owner.needs_fitting:
            earlier = stage.operator.owner.earlier.basis
            shares = unknown_shares(counts[stage.number or 0]) if stage.name == VOCABULARY else {}
            shares |= {name: each.unknown for name, each in earlier.items() if each.unknown is not None}
            bases[stage.operator.path] = {name: Basis(made[name], shares.get(name)) for name in made}
    return bases


def _fitted_columns(scan: Scan) -> Iterator[tuple[Stage, dict[str, list[str]]]]:
    """Each fitted step, with what has made each of the columns that it gets."""
    made: dict[str, list[str]] = {}
    schema, code = Schema(()), scan.origin and scan.origin.map_code
    for stage in scan.stages:
        if stage.is_typing:
            mapped = [f"the map {code}"] if code else []
            made = {feature.name: [*mapped, *_read_as(feature)] for feature in stage.schema.features}
        if step := stage.step:
            effects, before = step.effects, dict(made)
            if effects.is_encoding:
                names = (name for pattern in effects.changes for name in picked_names(pattern, schema))
                yield stage, {name: made.get(name, []) for name in names}
            new = {feature.name for feature in stage.schema.features} - made.keys()
            for pattern, sources in effects.changes.items():
                for name in picked_names(pattern, stage.schema):
                    if how := step.computation_of(name):
                        # An expression sees the row as it came, and the new columns before it.
                        behind = _behind([name] if effects.is_encoding else sources, made | before)
                        made[name] = [*behind, how]
            for name in new - made.keys():
                made[name] = [*_behind(effects.inputs, before), step.computation_of(name) or ""]
            made = {feature.name: made[feature.name] for feature in stage.schema.features}
        schema = stage.schema


def _behind(patterns: Sequence[str], made: Mapping[str, list[str]]) -> list[str]:
    if all(pattern in made for pattern in patterns):
        names = list(patterns)
    else:
        names = [name for name in made if is_picked(name, patterns) or f"{name}/key" in patterns]
    return list(dict.fromkeys(each for name in sorted(names) for each in made[name]))


def _read_as(feature: Feature) -> list[str]:
    """Only what changes values. Another width of number, or another spelling in the file, does not."""
    settings = {"default": feature.default, "item_default": feature.item_default}
    shown = {name: float(v) if type(v) is int else v for name, v in settings.items() if v is not None}
    kind = _KINDS.get(feature.type, feature.type) + "".join(f" with {n} {v!r}" for n, v in shown.items())
    # A vocabulary's digest changes as it grows, though no id does.
    earlier = (f"{e.step} {'' if e.step == VOCABULARY else e.digest}".strip() for e in feature.encodings)
    return [f"{feature.name} as {kind}", *earlier]


def _only_in(first: Sequence[str], second: Sequence[str]) -> str:
    return excerpt("; ".join([each for each in first if each not in second] or first))
