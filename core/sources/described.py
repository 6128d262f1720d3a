"""What files say of their own features, such as a label's classes, where the user's schema says nothing."""

import dataclasses
from collections.abc import Iterator, Mapping

from shardwright.base.notices import Notices
from shardwright.errors import DataError
from shardwright.schema.infer.contents import Contents
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import AUTO, Feature, Schema

# For each feature: the first file that describes a column so, and how many do.
Described = Mapping[Feature, tuple[str, int]]


def with_described(
    declared: Schema | None, described: Described, profile: Profile, notices: Notices
) -> Schema | None:
    """The user's schema, with the files' word in place of what it leaves to be inferred."""
    if not described or (declared and declared.is_complete):
        return declared
    schema = declared or Schema((), infer_others=True)
    left_open = {feature.source.casefold() for feature in schema.features if feature.type == AUTO}
    taken = {name.casefold() for feature in schema.features for name in (feature.name, *feature.sources)}
    dropped = tuple(f"{name.casefold()}/" for name in schema.drop)

    def is_other(feature: Feature) -> bool:
        names = [name.casefold() for name in (feature.name, *feature.sources)]
        return schema.infer_others and taken.isdisjoint(names) and not f"{names[1]}/".startswith(dropped)

    wanted = {f: seen for f, seen in described.items() if f.source.casefold() in left_open or is_other(f)}
    agreed = list(_agreed(wanted, profile, notices))
    by_source = {feature.source.casefold(): feature for feature in agreed}
    own = [_filled_in(feature, by_source.get(feature.source.casefold())) for feature in schema.features]
    return dataclasses.replace(schema, features=(*own, *filter(is_other, agreed)))


def _filled_in(feature: Feature, said: Feature | None) -> Feature:
    if said is None or feature.type != AUTO:
        return feature
    shape = feature.shape or said.shape
    return dataclasses.replace(
        feature, type=said.type, shape=shape, names=said.names, pad_value=said.pad_value
    )


def _agreed(described: Described, profile: Profile, notices: Notices) -> Iterator[Feature]:
    """Those on which all the files that have the column agree."""
    files = profile.files_by_name()
    by_name: dict[str, list[Feature]] = {}
    for feature in sorted(described, key=lambda feature: (described[feature], feature.name)):
        by_name.setdefault(feature.name, []).append(feature)
    for name, said in by_name.items():
        _refuse_other_classes(said, described)
        holders = max(files.get(source, 0).bit_count() for source in said[0].sources)
        if len(said) == 1 and described[said[0]][1] == holders:
            yield said[0]
        elif holders:
            _refuse_lossy_inference(said, described, profile)
            notices.add(
                f"{described[said[0]][0]} describes {name!r} as {said[0].type}, but other files differ, "
                "so it is inferred from its values. A schema can say otherwise."
            )


def _refuse_other_classes(said: list[Feature], described: Described) -> None:
    labels = [feature for feature in said if feature.names]
    if other := next((feature for feature in labels if feature.names != labels[0].names), None):
        raise DataError(
            f"{described[labels[0]][0]} and {described[other][0]} give {other.name!r} different classes. "
            "Declare it in a schema, as a label with all its `names`, or as string."
        )


def _refuse_lossy_inference(said: list[Feature], described: Described, profile: Profile) -> None:
    """Inference could round a float64, or whole numbers among floats, and store a label's bare indices."""
    for feature in said:
        kinds = profile.contents.get(feature.source, Contents()).kinds
        is_rounded = feature.type == "float64" or (feature.type == "int64" and "float32" in kinds)
        if is_rounded or (feature.names and "int64" in kinds):
            raise DataError(
                f"{described[feature][0]} describes {feature.name!r} as {feature.type}, but other files "
                "differ. Declare its type in a schema."
            )
