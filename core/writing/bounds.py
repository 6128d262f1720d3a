"""The bounds that a dataset must keep to be committed, or to pass for up to date."""

import math
from collections.abc import Mapping

from shardwright.dataset.layout import fit_path
from shardwright.dataset.manifest import Manifest, RowCounts
from shardwright.errors import DataError, UsageError, counted, suggest
from shardwright.schema.model import Schema
from shardwright.steps.fitted.lineage import VOCABULARY
from shardwright.steps.fitted.vocabulary import unknown_shares
from shardwright.writing.options import OTHERS, WriteOptions

_MORE_UNKNOWN = 0.3  # Than in a fit's own data.


def check_bounds(options: WriteOptions, schema: Schema, rows: RowCounts, missing: Mapping[str, int]) -> None:
    if rows.read + rows.added != rows.written + rows.rejected + rows.dropped:
        raise DataError(f"Rows were lost or doubled, so nothing is committed: {rows}. Please report this.")
    if rows.rejected > options.rejects_allowed(rows.read):
        raise DataError(
            f"Found {counted(rows.rejected, 'bad row')}, over --max-rejects {options.max_rejects}."
        )
    if rows.written == 0 and options.min_rows != 0:
        why = f"all {rows.read:,} were rejected or dropped" if rows.read else "the input holds none"
        if rows.read and rows.dropped == rows.read:
            why = f"the map or the steps dropped all {rows.read:,}"
        raise DataError(f"There are no rows to write: {why}. To allow an empty dataset, give --min-rows 0.")
    if options.min_rows and rows.written < options.min_rows:
        raise DataError(f"Found {counted(rows.written, 'row')}, under --min-rows {options.min_rows}.")
    if options.max_rows is not None and rows.written > options.max_rows:
        raise DataError(f"Found {counted(rows.written, 'row')}, over --max-rows {options.max_rows}.")
    check_bounded_features(options, schema)
    for feature in schema.features:
        bound = (options.max_missing or {}).get(feature.name)
        gaps = missing.get(feature.fields()[0].key, 0)
        if bound is not None and gaps > round(bound * rows.written, 6):
            raise DataError(
                f"Feature {feature.name!r} is missing from {gaps:,} of {rows.written:,} rows "
                f"({gaps / rows.written:.1%}), over --max-missing {bound * 100:g}%."
            )


def check_unknown(options: WriteOptions, manifest: Manifest) -> None:
    given, records = options.max_unknown or {}, [each for each in manifest.steps if each.name == VOCABULARY]
    names = [remark.rpartition(": ")[0] for record in records for remark in record.remarks]
    for name in sorted(given.keys() - {OTHERS, *names}):
        raise UsageError(
            f"--max-unknown: {name!r} has no vocabulary. {suggest(name, names, 'columns with one')}"
        )
    for nth, record in enumerate(records):
        basis = (manifest.fit_bases or {}).get(fit_path(VOCABULARY, nth), {})
        for name, share in unknown_shares(record.counts).items():
            bound, own = given.get(name, given.get(OTHERS)), basis[name].unknown if name in basis else None
            why = f"over --max-unknown {(bound or 0) * 100:g}%"
            if bound is None and own is not None:
                bound, why = own + _MORE_UNKNOWN, f"against {own:.1%} in the data that it was fitted on"
            if bound is not None and round(share - bound, 9) > 0:
                fix = "Check the input. If the tokens are new, give the step `grow: true`"
                if record.settings.get("grow"):
                    fix = "Check the input. To let it `grow` further, raise `max_size` or lower `min_count`"
                raise DataError(
                    f"{share:.1%} of the values of {name!r} are unknown to its vocabulary, {why}. {fix}. "
                    f"To allow them, give --max-unknown {name}={math.ceil(round(share * 100, 6))}%."
                )


def check_bounded_features(options: WriteOptions, schema: Schema) -> None:
    names = [feature.name for feature in schema.features]
    for flag, bounds in (("--max-missing", options.max_missing), ("--max-drift", options.max_drift)):
        for name in bounds or ():
            if name not in names and (flag, name) != ("--max-drift", OTHERS):
                raise UsageError(f"{flag}: there is no feature {name!r}. {suggest(name, names, 'features')}")
