"""What a dataset hands on to those made of it: its encodings, the jobs behind them, and its split rule."""

import base64
import dataclasses
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from shardwright import storage
from shardwright.dataset import layout
from shardwright.dataset.manifest import JobRecord, Manifest, is_inside
from shardwright.errors import DataError, DatasetError
from shardwright.schema.model import EncodedBy, Encodings
from shardwright.splits.options import SplitRule
from shardwright.steps.fitted.stored_fit import Content, StoredFit, checksum, line_ends
from shardwright.steps.patterns import picks

VOCABULARY = "vocabulary"
FOOTER_KEY, SPLIT_COLUMN_KEY = b"shardwright.lineage", b"shardwright.split_column"  # Of a Parquet export.

_MOST_EMBEDDED_BYTES = 48 << 20  # Arrow refuses a footer in which a value has over 100 MB.


class _Document(msgspec.Struct):
    columns: dict[str, Encodings]
    jobs: list[JobRecord]
    files: dict[str, bytes]
    elsewhere: dict[str, tuple[str, str]]  # The URL and the checksum of each file that is too large.
    split_rule: SplitRule | None
    chosen_by: list[SplitRule]


@dataclass(frozen=True)
class Lineage:
    place: str = ""
    columns: Mapping[str, Encodings] = field(default_factory=dict)  # The plain ones too.
    jobs: Sequence[JobRecord] = ()  # Those that made its values of raw rows, oldest first.
    files: Mapping[str, Content] = field(default_factory=dict)  # What their steps stored.
    split_rule: SplitRule | None = None
    chosen_by: Sequence[SplitRule] = ()  # Earlier rules, of whose splits it holds only some.
    tells_computed: bool = True  # Whether `columns` says where a step computed on an encoded column.

    @classmethod
    def of(cls, url: str, manifest: Manifest) -> "Lineage":
        files = {
            file.path: Content(storage.join(url, file.path), file.checksum)
            for file in manifest.side_files
            if layout.is_of_a_step(file.path)
        }
        names, stored = manifest.schema.get("features", {}), manifest.encodings
        if stored is msgspec.UNSET:
            stored = _as_released(url, manifest, files)
            # Those releases did not record whether a new column was computed from an encoded one.
            raw = (manifest.schema_before_steps or {}).get("features", names) if stored else names
            names = [name for name in names if name in raw or name in stored]
        columns = {name: stored.get(name, ()) for name in names}
        rule = manifest.split_rule or SplitRule.of(manifest.options)
        tells = manifest.encodings is not msgspec.UNSET
        return cls(url, _located(columns, files), manifest.jobs, files, rule, manifest.chosen_by or (), tells)

    @classmethod
    def from_footer(cls, url: str, text: bytes) -> "Lineage":
        try:
            found = msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=_Document)
            files = {path: Content(data, checksum(data)) for path, data in found.files.items()}
            files |= {path: Content(*place) for path, place in found.elsewhere.items()}
            if not all(map(is_inside, files)):
                raise ValueError("a path leads out of its folder")
        except (ValueError, zlib.error) as error:
            raise DataError(f"{url}: the encodings in its footer are damaged: {error}.") from None
        return cls(url, _located(found.columns, files), found.jobs, files, found.split_rule, found.chosen_by)

    def to_footer(self) -> bytes:
        columns, jobs, files = self.stored_beside({})
        held = {path: content.read() for path, content in files.items()}
        fits = sum(map(len, held.values())) <= _MOST_EMBEDDED_BYTES
        far = {} if fits else {p: (c.held, c.checksum) for p, c in files.items() if isinstance(c.held, str)}
        near = {path: data for path, data in held.items() if path not in far}
        document = _Document(columns, jobs, near, far, self.split_rule, list(self.chosen_by))
        return base64.b64encode(zlib.compress(msgspec.json.encode(document), 1))

    @property
    def is_encoded(self) -> bool:
        return any(self.columns.values())

    def of_splits(self, read: Collection[str], there: Collection[str]) -> "Lineage":
        """For the rows of only some of its splits, which a new split must not hash in the same way."""
        if self.split_rule is None or {*there} <= {*read}:
            return self
        return dataclasses.replace(self, chosen_by=[*self.chosen_by, self.split_rule])

    def stored_beside(
        self, own: Collection[str]
    ) -> tuple[dict[str, Encodings], list[JobRecord], dict[str, Content]]:
        """Its columns, jobs and files as a folder stores them that has the files `own` too."""
        prefix = ""
        while any(prefix + path in own for path in self.files):
            prefix += "earlier/"
        files = {prefix + path: content for path, content in self.files.items()}

        def stored(encoding: EncodedBy) -> EncodedBy:
            if encoding.content is None:
                return encoding
            content, path = encoding.content, prefix + encoding.figures["file"]
            if path not in files or files[path].checksum != content.checksum:  # It is another input's.
                path = f"{layout.FITTED}/{content.checksum[-16:]}/{storage.basename(path)}"
            files[path] = content
            return replace(encoding, figures=encoding.figures | {"file": path}, content=None)

        columns = {name: tuple(map(stored, chain)) for name, chain in self.columns.items()}
        return columns, [replace(job, prefix=prefix + job.prefix) for job in self.jobs], files


def joined(lineages: Sequence[Lineage], remedy: str, names: Collection[str] | None = None) -> Lineage:
    """The lineage of their rows together, with the last one's jobs. With `names`, only those must agree."""
    last, columns = lineages[-1], {}
    files = dict(last.files)
    for name in dict.fromkeys(name for each in lineages for name in each.columns):
        if names is None or name in names:
            found = [(each.place, each.columns[name]) for each in lineages if name in each.columns]
            columns[name] = agreed(name, found, remedy) if any(chain for _, chain in found) else ()
            _check_computed(name, lineages if columns[name] else (), remedy)
            for own, longest in zip(last.columns.get(name, ()), columns[name], strict=False):
                if own.digest != longest.digest:
                    files[own.figures["file"]] = longest.content
    chosen_by = list(dict.fromkeys(rule for each in lineages for rule in each.chosen_by))
    rule = next((each.split_rule for each in reversed(lineages) if each.split_rule), None)
    return Lineage(last.place, columns, last.jobs, files, rule, chosen_by)


def agreed(name: str, found: Sequence[tuple[str, Encodings]], remedy: str) -> Encodings:
    """The encodings under which a column of several places is one. Of vocabularies, that is the longest."""
    last, chains = found[-1][1], [[each for each in chain if each.digest] for _, chain in found]

    def refusal(one: int, other: int) -> DatasetError:
        first, second = sorted((one, other))
        is_text = any(not each.column for each in (*chains[first], *chains[second]))
        what, same = ("tokenizers", "the tokenizer") if is_text else ("fits", "--fitted and the folder")
        return DatasetError(
            f"The {what} disagree on {name!r}: a value stands for one thing in {found[first][0]} and for "
            f"another in {found[second][0]}. Convert one with {same} of the other, or {remedy}."
        )

    for at, chain in enumerate(chains):
        if [each.step for each in chain] != [each.step for each in chains[0]]:
            raise refusal(0, at)
    longest = []
    for alike in zip(*chains, strict=True):
        best = max(reversed(range(len(alike))), key=lambda at: alike[at].figures.get("size", 0))
        others = {each.digest: at for at, each in enumerate(alike) if each.digest != alike[best].digest}
        for at in _not_prefixes(alike[best], {at: alike[at] for at in others.values()}):
            raise refusal(best, at)
        longest.append(alike[best])
    return tuple(longest.pop(0) if each.digest else each for each in last)


def _not_prefixes(whole: EncodedBy, others: dict[int, EncodedBy]) -> list[int]:
    """The keys of the `others` that are no vocabulary with which `whole` starts."""
    if not others or whole.step != VOCABULARY or whole.content is None:
        return list(others)
    ends = line_ends(lines := whole.content.read())
    return [
        at
        for at, each in others.items()
        if each.figures.get("type") != whole.figures["type"]
        or each.figures["checksum"] != checksum(memoryview(lines)[: ends[each.figures["size"]]])
    ]


def _check_computed(name: str, lineages: Sequence[Lineage], remedy: str) -> None:
    """What is computed from ids, such as `city + 1`, does not stand for what they do."""
    places = {
        any(step.step in ("derive", "map") for step in each.columns[name]): each.place
        for each in lineages
        if each.tells_computed and name in each.columns
    }
    if len(places) > 1:
        raise DatasetError(
            f"The encodings disagree on {name!r}: it is computed from encoded values in {places[True]}, and "
            f"not in {places[False]}. Give both the same steps, or {remedy}."
        )


def check_split_rules(lineages: Sequence[Lineage], remedy: str) -> None:
    first: dict[frozenset[str], Lineage] = {}
    for lineage in lineages:
        if (rule := lineage.split_rule) and rule.key:
            other = first.setdefault(frozenset(rule.key), lineage)
            if other.split_rule != rule:
                raise DatasetError(
                    f"The split rules disagree: {other.place} has {other.split_rule}, and {lineage.place} "
                    f"has {rule}. One key could lie in two splits. Convert both by one rule, or {remedy}."
                )


def _located(columns: Mapping[str, Encodings], files: Mapping[str, Content]) -> dict[str, Encodings]:
    return {
        name: tuple(replace(each, content=files.get(each.figures.get("file", ""))) for each in chain)
        for name, chain in columns.items()
    }


def _as_released(url: str, manifest: Manifest, files: Mapping[str, Content]) -> dict[str, Encodings]:
    """The encodings of a dataset from before they were stored, as far as its steps and fits tell."""
    found: dict[str, Encodings] = {}
    for nth, record in enumerate(each for each in manifest.steps if each.name == "tokenize"):
        if isinstance(record.settings, dict) and "sha256" in record.settings:
            encoding = EncodedBy("tokenize", record.settings["sha256"], {"file": layout.tokenizer_path(nth)})
            names = (name for name in manifest.schema["features"] if picks(record.settings["column"], name))
            found |= dict.fromkeys(names, (encoding,))
    paths = [path for path in files if path.startswith(layout.FITTED) and path.endswith(".json")]
    fits = [StoredFit.parse(files[path].read(), storage.join(url, path), str) for path in paths]

    def of_fits(name: str, digests: str) -> Iterator[EncodedBy]:
        figures = {fit.digest_of(name): fit.columns[name] for fit in fits if name in fit.columns}
        for step, _, digest in (each.partition(":") for each in digests.split()):
            yield EncodedBy(step, digest, figures.get(digest, {}), name)

    for name, digests in (manifest.fits or {}).items():
        found[name] = (*found.get(name, ()), *of_fits(name, digests))
    return found
