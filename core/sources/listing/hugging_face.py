"""The folders of Hugging Face's `save_to_disk` and `load_dataset`: Arrow streams, listed in JSON."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from shardwright import storage
from shardwright.errors import DataError
from shardwright.sources.listing.names import refuse_broken_sets
from shardwright.splits.names import SPLIT_NAME_RULE, is_split_name
from shardwright.storage.base import Stat

_SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"


def saved_folders(listed: Mapping[str, Stat]) -> list[str]:
    """Those among these files that hold a `DatasetDict`, or a `Dataset` that is no part of one."""
    dicts = {storage.parent(url) for url in listed if storage.basename(url) == _SPLITS}
    described = {storage.parent(url) for url in listed if storage.basename(url) == _INFO}
    single = described & {storage.parent(url) for url in listed if url.endswith((f"/{_STATE}", ".arrow"))}
    return sorted(dicts | {folder for folder in single if storage.parent(folder) not in dicts})


def is_saved(url: str) -> bool:
    """Whether Hugging Face gives its files such a name."""
    return storage.basename(url) in (_SPLITS, _STATE, _INFO) or url.endswith(".arrow")


def saved_files(folder: str, listed: Mapping[str, Stat]) -> list[tuple[Stat, str | None]]:
    """With their splits. Only those that it lists, since cached results of `map` may lie beside them."""
    is_dict = storage.join(folder, _SPLITS) in listed
    if not is_dict and storage.join(folder, _STATE) in listed:
        return [(file, None) for file in _of_dataset(folder, listed)]
    index, found = storage.join(folder, _SPLITS if is_dict else _INFO), list[tuple[Stat, str | None]]()
    for split in _read(index, lambda found: list(map(str, found["splits"]))):
        if not is_split_name(split):
            raise DataError(
                f"{folder} has a split named {split!r}: {SPLIT_NAME_RULE}. "
                "Give each of its folders as SPLIT=INPUT."
            )
        files = _of_dataset(f"{folder}/{split}", listed) if is_dict else _cached(folder, split, listed)
        found += [(file, split) for file in files]
    return found


def _cached(folder: str, split: str, listed: Mapping[str, Stat]) -> list[Stat]:
    """`load_dataset` names a split's files NAME-SPLIT.arrow, with shard numbers if there are several."""
    pattern = re.compile(rf"{re.escape(folder)}/[^/]+-{split}(-\d+-of-\d+)?\.arrow")
    urls = sorted(filter(pattern.fullmatch, listed)) or [storage.join(folder, f"NAME-{split}.arrow")]
    refuse_broken_sets(urls, lambda url: True)
    return [_present(folder, storage.basename(url), listed) for url in urls]


def _of_dataset(folder: str, listed: Mapping[str, Stat]) -> list[Stat]:
    def names(state: Any) -> list[str]:
        if state.get("_indices_data_files"):
            raise DataError(
                f"{folder} keeps a choice of its rows apart from them. Load it and save it again."
            )
        return [str(each["filename"]) for each in state["_data_files"]]

    return [_present(folder, name, listed) for name in _read(_present(folder, _STATE, listed).url, names)]


def _present(folder: str, name: str, listed: Mapping[str, Stat]) -> Stat:
    url = storage.join(folder, name)
    if url not in listed:
        raise DataError(f"{url} is part of a Hugging Face dataset, but is missing. Copy or save it again.")
    return listed[url]


def _read(url: str, pick: Callable[[Any], list[str]]) -> list[str]:
    try:
        return pick(json.loads(storage.store_for(url).read_bytes(url)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DataError(
            f"{url} is damaged, or Hugging Face did not write it. Copy or save it again."
        ) from None
