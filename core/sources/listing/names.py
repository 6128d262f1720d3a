"""What the names in a folder say: the files' order, their splits, and whether the set is whole."""

import os
import re
import shlex
import string
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from shardwright import storage
from shardwright.errors import DataError, UsageError
from shardwright.sources.registry import format_by_name, without_compression

_SPLITS = "train|test|validation|valid|val|dev|evaluation|eval|holdout"
_SHORT_FOR = {"trn": "train", "tst": "test", "t10k": "test"}  # The last is MNIST's.
_SPLIT_ENDING = re.compile(rf"(?i:({_SPLITS}|{'|'.join(_SHORT_FOR)})(?:ing|set|data)?)(?![a-z])")
# A word of its own, also in camelCase and after an acronym.
_SPLIT_WORD = re.compile(r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z]))" + _SPLIT_ENDING.pattern)
_NUMBERING = re.compile(r"(?:part|shard|[-_]of)?[-_]?[0-9a-f]*\d[0-9a-f]*|[-_ ]")  # Hashes too.
_PART_OF = re.compile(r"(.*?)(?<!\d)(\d{1,9})([-_]of[-_](\d{1,9}))([^/]*)")
_MOST_SHOWN = 12  # Files in a hint.


def in_order(url: str) -> tuple[str, str]:
    """A key by which part.2 comes before part.10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(32), url), url


def splits_by_name(root: str, urls: Collection[str], by_partition: bool = True) -> dict[str, str]:
    """A split for every file, or for none. The URL of a folder that stands for its files ends with /."""
    shared = os.path.commonprefix(list(urls))  # noqa: RUF071, since names too may start alike.
    start = max(len(shared.rstrip(string.ascii_letters + string.digits)), len(root) + 1)
    found = {url: _split_and_rest(url[start:], "=" in url[:start].rpartition("/")[2]) for url in urls}
    named = {url: split for url, (split, _, _) in found.items()}
    splits = set(named.values()) - {""}
    if not splits:  # A word's ending counts only where names pair up, as fraudtrain and fraudtest do.
        joined = {url: _split_and_rest(url[start:], False, _SPLIT_ENDING) for url in urls}
        named, rests = {url: each[0] for url, each in joined.items()}, {each[1] for each in joined.values()}
        return named if len(rests) == 1 and all(named.values()) and {"train"} < {*named.values()} else {}
    are_values = all(is_value for split, _, is_value in found.values() if split)
    if are_values and not (by_partition and "train" in splits):
        return {}  # Such as env=dev beside env=test.
    rests = {rest for split, rest, _ in found.values() if split}
    others = sorted(url for url, (split, rest, _) in found.items() if not split or rest != min(rests))
    if len(splits) > 1 and not others:
        return named
    # One word alone shows a split only where it is all that sets a name apart: test.csv, but not ab_test.csv.
    is_apart = not rests.isdisjoint(["", *(found[url][1] for url in others if not found[url][0])])
    if len(splits) > 1 or (others and is_apart and splits - {"train", "dev"}):
        raise UsageError(
            f"The names in {root} show splits, but {others[0]} does not fit the others. Give each split as "
            f"SPLIT=INPUT, such as {_as_inputs(named)}. To mix the files, give a glob as train=GLOB."
        )
    return {}


def _as_inputs(splits: Mapping[str, str]) -> str:
    """A hint that may be pasted, so it names every file of each split, or else no file."""
    if "train" not in splits.values():
        splits = {url: split or "train" for url, split in splits.items()}
    inputs = [f"{splits[url]}={url}" for url in sorted(splits, key=in_order) if splits[url]]
    if len(inputs) > _MOST_SHOWN:
        inputs = [f"{split}=GLOB" for split in sorted(set(splits.values()) - {""})]
    return shlex.join(inputs)


def lone_split(root: str, urls: Collection[str]) -> dict[str, str]:
    """For a folder that holds only held-out rows: test.csv, test/ or split=test/, but not ab_test.csv."""
    splits = {}
    for url in urls:
        splits[url], rest, _ = _split_and_rest(url[len(root) + 1 :], is_value=False)
        if splits[url] in ("", "train", "dev") or rest.rpartition("/")[2] not in ("", "split="):
            return {}
    return splits


def _split_and_rest(path: str, is_value: bool, words: re.Pattern[str] = _SPLIT_WORD) -> tuple[str, str, bool]:
    """A path's split, what else sets it apart but for shard numbers, and whether it is a key=value."""
    *folders, name = path.split("/")
    name = _stem(name)
    for depth, part in enumerate([*folders, name]):
        if word := words.search(part):
            rest = f"{part[: word.start()]} {part[word.end() :]}"
            rest = rest if "fold" in rest.lower() else _NUMBERING.sub("", rest)  # Folds share their rows.
            is_value = "=" in part or (is_value and not depth)
            split = word[1].lower()
            return _SHORT_FOR.get(split, split), "/".join([*folders[:depth], rest]), is_value
    return "", "/".join([*folders, _NUMBERING.sub("", name)]), False


def _stem(path: str) -> str:
    """Without the endings of its compression and its format."""
    path = without_compression(path)
    return path.rpartition(".")[0] if format_by_name(storage.basename(path)) else path


def refuse_copies(urls: Iterable[str]) -> None:
    """Stop at one table in two forms."""
    first: dict[str, str] = {}
    for url in urls:
        if (other := first.setdefault(_stem(url), url)) != url:
            raise DataError(
                f"{url} looks like a copy of {other}, which would double its rows. Remove one, or name "
                "the files with a glob that leaves it out. If they differ, give each as an input."
            )


def refuse_broken_sets(urls: Iterable[str], glob: str = "*") -> None:
    """Files named N-of-M must be one set, with every part that the input's `glob` would have matched."""
    sets: dict[tuple[str, str], dict[int, re.Match[str]]] = {}
    for part in filter(None, (_PART_OF.fullmatch(url) for url in urls if "of" in url)):
        parts = sets.setdefault((part[1], _NUMBERING.sub("", without_compression(part[5]))), {})
        rival = parts.get(int(part[2])) or next(iter(parts.values()), part)
        if int(part[2]) in parts or int(rival[4]) != int(part[4]):
            raise DataError(
                f"{rival[0]} and {part[0]} belong to different sets of parts, so one is left from an earlier "
                "run. Remove the stale set, or name the other with a glob."
            )
        parts[int(part[2])] = part
    asked = [glob.replace("**/", "") + below for below in ("", "/*")]
    for parts in sets.values():
        start, number, of, total, end = next(iter(parts.values())).groups()
        first = int(int(total) in parts and 0 not in parts)
        for index in range(first, first + min(int(total), 1 << 20)):
            url = f"{start}{index:0{len(number)}}{of}{end}"
            if index not in parts and any(fnmatchcase(url, pattern) for pattern in asked):
                raise DataError(
                    f"{url} is missing from a set of {int(total):,} parts. Wait for it or copy it again. To "
                    "read only some parts, name them outright."
                )
