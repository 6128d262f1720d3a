"""The encodings that a job's input brings, where it is datasets, their shards or their exports."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from shardwright import storage
from shardwright.dataset import layout
from shardwright.dataset.manifest import parse_manifest
from shardwright.errors import StorageError
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import EncodedBy, Encodings, Feature, Schema
from shardwright.steps.fitted.lineage import Lineage, check_split_rules, joined
from shardwright.table.files import InputFile

_SHARD = re.compile(r"(.*?)(?:/Split-[^/]+)?/[^/]+tfrecord-\d{5,}-of-\d{5,}(?:\.gz)?")


def inherit(
    schema: Schema, files: Sequence[InputFile], footers: Mapping[int, bytes], profile: Profile, splits: bool
) -> tuple[Schema, Lineage]:
    """The schema with the input's encodings. `splits` says whether the job assigns splits of its own."""
    found = [*_of_shards(files)]
    found += [(Lineage.from_footer(f.url, footers[f.index]), [f]) for f in files if f.index in footers]
    if not found:
        return schema, Lineage()
    # Of days whose vocabulary grew, the fit that holds the most is the one to keep.
    lineages = sorted((lineage for lineage, _ in found), key=lambda each: (each.is_encoded, _tokens(each)))
    known = sum(1 << file.index for _, own in found for file in own)
    urls, plain = {file.index: file.url for file in files}, []
    for name, holders in profile.files_by_name().items() if any(e.is_encoded for e in lineages) else ():
        if others := holders & ~known:
            plain.append(Lineage(urls[others.bit_length() - 1], {name: ()}))
    names = {name.casefold(): name for each in lineages for name in each.columns}
    sources = {f.name: names.get(f.source.casefold(), f.source) for f in schema.features}
    lineage = joined([*plain, *lineages], "list the column under `drop` in a schema", {*sources.values()})
    if splits or not any(file.split for file in files):
        lineage = dataclasses.replace(lineage, split_rule=None)
    else:
        check_split_rules(lineages, "split them anew with --split")
    if not lineage.is_encoded:
        return schema, Lineage(split_rule=lineage.split_rule, chosen_by=lineage.chosen_by)
    encoded = (
        dataclasses.replace(feature, encodings=lineage.columns.get(sources[feature.name], ()))
        for feature in schema.features
    )
    return dataclasses.replace(schema, features=tuple(encoded)), lineage


def past_map(
    given: Schema, made: Schema, lineage: Lineage, changed: frozenset[str]
) -> tuple[Schema, Lineage]:
    """What a map makes, with the encodings of the columns that it was given, which it may not change.

    A number under a new name, or in a plain column that it `changed`, may be computed from any of them.
    A split key may have changed too.
    """
    had = {f.name.casefold(): f.encodings for f in given.features if f.name not in changed}
    behind = tuple(each for chain in had.values() for each in chain)

    def encodings(feature: Feature) -> Encodings:
        is_computed = behind and feature.type in ("int64", "float32", "float64")
        return had.get(feature.source.casefold(), (*behind, EncodedBy("map")) if is_computed else ())

    features = tuple(dataclasses.replace(each, encodings=encodings(each)) for each in made.features)
    if not any(feature.encodings for feature in features):
        return made, Lineage(chosen_by=lineage.chosen_by)
    return dataclasses.replace(made, features=features), dataclasses.replace(lineage, split_rule=None)


def _of_shards(files: Sequence[InputFile]) -> Iterator[tuple[Lineage, list[InputFile]]]:
    """A shard that is named by itself still belongs to the dataset whose manifest lists it."""
    by_folder: dict[str, list[InputFile]] = {}
    for file in files:
        if shard := _SHARD.fullmatch(file.url):
            by_folder.setdefault(shard[1], []).append(file)
    for folder, own in by_folder.items():
        url, data = storage.join(folder, layout.MANIFEST), None
        with suppress(*([] if own[0].table else [StorageError])):
            data = storage.read_or_none(url)
        if data is None:
            continue
        manifest = parse_manifest(data, url)
        splits = {
            storage.join(folder, s.file.path): each.name for each in manifest.splits for s in each.shards
        }
        if own := [file for file in own if file.url in splits]:
            read = {splits[file.url] for file in own}
            yield Lineage.of(folder, manifest).of_splits(read, splits.values()), own


def _tokens(lineage: Lineage) -> int:
    return sum(each.figures.get("size", 0) for chain in lineage.columns.values() for each in chain)
