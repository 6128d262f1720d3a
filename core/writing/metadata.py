"""Staging a dataset's metadata, from what its writers reported."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import cast

from msgspec import UNSET
from msgspec.structs import replace

import shardwright
from shardwright.commit.destination import digest_of
from shardwright.commit.publish import StagedDataset
from shardwright.dataset import layout
from shardwright.dataset.manifest import (
    FORMAT_VERSION,
    INHERITED_VERSION,
    PAD_VALUE_VERSION,
    Manifest,
    Split,
    StepRecord,
    is_inside,
)
from shardwright.dataset.tfds import TfdsSplit, describe_features, describe_info
from shardwright.errors import DataError, Notices, UsageError
from shardwright.plan.fit_bases import fit_bases
from shardwright.plan.scan import Scan
from shardwright.plan.tables import rules_of
from shardwright.schema.files import schema_to_dict
from shardwright.schema.model import EncodedBy, Encodings, Schema
from shardwright.sources.listing.files import describe_inputs, fingerprint
from shardwright.steps.fitted.fittable import FitStep
from shardwright.steps.fitted.reuse import pin_fits
from shardwright.steps.fitted.stored_fit import Content
from shardwright.steps.fitted.tokens import forget_loaded
from shardwright.steps.needed import without_left_out
from shardwright.steps.nodes import JobStep
from shardwright.steps.splitting import hash_name
from shardwright.steps.stage import Conform
from shardwright.storage.reads import Reads
from shardwright.writing.shards import Output, ShardPlan, SplitPlan, StagedShard, notices_about, stage_shard
from shardwright.writing.tally import Tally, check_unknown, join_rejects


def stage_metadata(
    target: Output, scan: Scan, tally: Tally, plan: ShardPlan, written: list[StagedShard]
) -> StagedDataset:
    options, schema = target.options, scan.schema
    shards = {name: _shards_of(target, name, planned, written) for name, planned in plan.items()}
    splits = [Split(name, [shard.stored for shard in staged]) for name, staged in shards.items()]
    missing = dict(sorted(tally.missing.items()))
    compression = "gzip" if options.gzip else None
    input_list = describe_inputs(scan.input_files)

    template = layout.shard_template(options.layout, compression)
    for_tfds = (TfdsSplit(s.name, [shard.records for shard in s.shards], s.bytes, template) for s in splits)
    contents = {
        layout.DATASET_INFO: describe_info(options.name, "tfrecord", for_tfds),
        layout.INPUTS: input_list,
        **describe_features(schema, missing),
    }
    forget_loaded()
    for stage in scan.stages:
        for path, content in stage.operator.files().items():
            is_taken = path == layout.MANIFEST or contents.setdefault(path, content) != content
            if is_taken or not is_inside(path):
                raise UsageError(f"The step {stage.name} cannot add {path!r} to the dataset.")
    lineage = dataclasses.replace(scan.lineage, columns=_encodings(scan))
    encodings, earlier_jobs, inherited = lineage.stored_beside(contents)

    typed = next(stage.schema for stage in scan.stages if type(stage.operator) is Conform)
    map_input = scan.origin and scan.origin.map_input
    meanings, map_meanings = (
        {f.name: dataclasses.replace(f.meaning, stray=None) for f in each.features if f.meaning}
        for each in (typed, map_input or Schema(()))
    )
    everything = Notices(set(notices_about(plan, options, schema, tally)))
    for each in (scan.notices, tally.notices):
        everything.merge(each)
    if options.gzip:
        everything.add("TFDS cannot read gzip shards. TensorFlow, TFX and Shardwright's readers can.")
    has_pad_value = any(feature.pad_value is not None for feature in schema.features)
    version = INHERITED_VERSION if earlier_jobs else PAD_VALUE_VERSION if has_pad_value else FORMAT_VERSION
    bases = fit_bases(scan, tally.steps)
    described = Manifest(
        format_version=version,
        written_by=f"shardwright {shardwright.__version__}",
        name=options.name,
        compression=compression,
        schema=schema_to_dict(schema),
        fields=schema.fields(),
        missing=missing,
        splits=splits,
        rows=tally.counts(),
        rejects_by_reason=dict(sorted(tally.rejects.items())),
        split_hash=hash_name(options),
        options=dict(target.recipe),
        inputs_fingerprint=fingerprint(input_list) if scan.origin else None,
        notices=everything.lines(),
        steps=list(_step_records(target, scan, tally)),
        map_input_schema=schema_to_dict(map_input) if map_input else UNSET,
        input_rules=replace(rules_of(scan), meanings=meanings, map_meanings=map_meanings),
        schema_before_steps=schema_to_dict(typed) if target.recipe.get("steps") else UNSET,
        earlier_jobs=earlier_jobs or UNSET,
        encodings=encodings if encodings or target.recipe.get("steps") else UNSET,
        fits=_fit_digests(encodings) or UNSET,
        fit_bases=bases or UNSET,
        decimal_mark=scan.origin.decimal_mark or UNSET if scan.origin else UNSET,
        split_rule=scan.split_rule or UNSET,
        chosen_by=list(lineage.chosen_by) or UNSET,
    )
    check_unknown(options, described)
    own = {path: Content.of(content) for path, content in contents.items()}
    described, stored = without_left_out(described, own | inherited)
    side_files = [target.stage_bytes(path, content.read()) for path, content in stored.items()]
    if tally.reject_files:
        side_files.append(join_rejects(target, tally))
    if known := [origin.reads for origin in (scan.origin, *scan.others) if origin and origin.reads]:
        reads = functools.reduce(Reads.merge, [*known, tally.reads], Reads())
        side_files.append(target.stage_lines(layout.READS, reads.in_order(target.keep_lines)))
    pin_fits(scan.stages, bases)
    manifest = replace(described, side_files=[staged.file for staged in side_files]).to_json()
    files = [file for shard in chain(*shards.values()) for file in (shard.file, shard.index)] + side_files
    return StagedDataset([*files, target.stage_bytes(layout.MANIFEST, manifest)], digest_of(manifest))


def _encodings(scan: Scan) -> dict[str, Encodings]:
    """Of the encoded columns, with the figures that this job has fitted."""
    fits = {stage.number: stage.operator.fit for stage in scan.stages if isinstance(stage.operator, FitStep)}

    def fitted(each: EncodedBy) -> EncodedBy:
        if each.number not in fits:  # It is complete, or a user's fitter whose fit cannot be stored.
            return each if each.number is None else EncodedBy(each.step)
        fit = fits[each.number]
        return EncodedBy(each.step, fit.digest_of(each.column), fit.columns.get(each.column, {}), each.column)

    return {f.name: tuple(map(fitted, f.encodings)) for f in scan.schema.features if f.encodings}


def _fit_digests(encodings: Mapping[str, Encodings]) -> dict[str, str]:
    digests = {
        name: " ".join(f"{each.step}:{each.digest}" for each in steps if each.column == name)
        for name, steps in encodings.items()
    }
    return {name: text for name, text in digests.items() if text}


def _step_records(target: Output, scan: Scan, tally: Tally) -> Iterator[StepRecord]:
    stages = {stage.number: stage for stage in scan.stages}
    for number, step in enumerate(target.recipe.get("steps", ())):
        ((name, settings),) = step.items()
        counts = {what: int(count) for what, count in sorted(tally.steps[number].items())}
        remarks = list(stages[number].operator.remarks(Counter(counts)))
        rows_in, rows_out = counts.pop("rows_in", 0), counts.pop("rows_out", 0)
        effects = cast(JobStep, stages[number].step).effects
        needs = list(effects.reads) if effects.is_own else UNSET
        yield StepRecord(name, settings, rows_in, rows_out, counts, remarks, needs)


def _shards_of(target: Output, split: str, plan: SplitPlan, written: list[StagedShard]) -> list[StagedShard]:
    """In order. No writer is called for a range of keys that holds no record, so its shard is staged here."""
    shards = [shard for shard in written if shard.split == split]
    for number in set(range(plan.shards)) - {shard.number for shard in shards}:
        with stage_shard(target, split, number, plan.shards, []) as empty:
            shards.append(empty)
    records = sum(shard.stored.records for shard in shards)
    if (len(shards), records) != (plan.shards, plan.records):
        raise DataError(
            f"The runner lost or doubled records of split {split!r}: {plan.records:,} were encoded and "
            f"{records:,} written. Nothing is committed."
        )
    return sorted(shards, key=lambda shard: shard.number)
