"""The names of a dataset's files, relative to its folder."""

MANIFEST = "shardwright.json"
DATASET_INFO = "dataset_info.json"
FEATURES = "features.json"
INPUTS = "shardwright-inputs.jsonl"
READS = "shardwright-reads.jsonl"
REJECTS = "rejects.jsonl"
FITTED = "fitted"
# Holds staged files, the lock and the journal while a run lasts, or after one was cut short.
WORK_FOLDER = ".shardwright"
# Present from just before the old metadata is withdrawn until just after the new manifest is in place.
JOURNAL = f"{WORK_FOLDER}/journal.json"
# How the text begins that stands in for a withdrawn file on an object store.
TOMBSTONE = b"Withdrawn by the Shardwright commit "


def shard_template(layout: str, compression: str | None) -> str:
    """The shards' paths, as a TFDS `filepathTemplate`."""
    template = {
        "tfds": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
        "tfx": "Split-{SPLIT}/data_tfrecord-{SHARD_X_OF_Y}",
    }[layout]
    return template + (".gz" if compression else "")


def shard_path(template: str, name: str, split: str, shard: int, shards: int) -> str:
    width = max(5, len(str(shards)))
    position = f"{shard:0{width}}-of-{shards:0{width}}"
    return template.format(DATASET=name, SPLIT=split, FILEFORMAT="tfrecord", SHARD_X_OF_Y=position)


def fit_path(step: str, nth: int, is_own: bool = False) -> str:
    """Of a step's figures. `nth` counts the steps of its name before it, which a user's class may share."""
    return f"{FITTED}/{'own-' * is_own}{step}-{nth}.json"


def tokens_path(nth: int, number: int) -> str:
    return f"{FITTED}/vocabulary-{nth}-{number}.txt"


def tokenizer_path(nth: int) -> str:
    return f"tokenizer-{nth + 1}.json" if nth else "tokenizer.json"


def chat_path(nth: int, name: str) -> str:
    """In a folder that transformers can load as a tokenizer."""
    return f"chat-{nth + 1}/{name}" if nth else f"chat/{name}"


def is_of_a_step(path: str) -> bool:
    """Whether a step stored this side file, so that it goes with the columns to other datasets."""
    is_metadata = path.endswith((DATASET_INFO, FEATURES, REJECTS, ".labels.txt"))
    return not (is_metadata or path.startswith("shardwright"))


def index_path(split: str, shard: int) -> str:
    # No "tfrecord" in the name, so that a recursive glob for shards does not find it.
    return f"index/{split}-{shard:05}.idx"
