"""Drawing whole jobs from a seed: a table with awkward values, its form, a chain of steps and split options.

Every step of the registry leads a job of its own. One with no entry in `SETTINGS` gets settings that are
drawn from its declared options. LAW_ROUNDS=50 draws fifty times as many jobs.
"""

import csv
import dataclasses
import json
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import shardwright
from shardwright import ShardwrightError, UsageError
from shardwright.plan.binding import bind
from shardwright.plan.plan import plan_of
from shardwright.plan.scan import Scan
from shardwright.plan.tables import table_in
from shardwright.schema.files import load_schema
from shardwright.splits.options import SplitOptions
from shardwright.steps.nodes import REQUIRED
from shardwright.steps.registry import STEPS, parse_steps, step_class
from shardwright.steps.stage import Conform, Stage
from tests.support import chats, tokenizers

# No step changes or drops the column `n`, so it tells which rows of the input a record was made of.
TYPES = {"n": "int64", "user": "string", "item": "string", "price": "float32", "day": "int64", "y": "int64"}
RULED = "late"  # The split that rules give, and weights never do.
SEEDS = [(name, round) for round in range(int(os.environ.get("LAW_ROUNDS", 1))) for name in STEPS]

_USERS = ["ann", "Ann", "bo", "é", "a,b", 'q"t', "x y", *(f"u{number}" for number in range(25))]
_PRICES = [0.0, -0.0, 0.1, 2.5, -7.25, 1e6, 3.0, 3.0]


def draw_table(rng):
    return [
        {
            "n": n,
            "user": rng.choice(_USERS[: rng.choice([4, len(_USERS)])]),
            "item": " ".join(rng.choices(["the", "rain", "in", "plain"], k=rng.randint(1, 3))),
            "price": rng.choice(_PRICES) if rng.random() < 0.95 else None,
            "day": rng.randrange(10),
            "y": rng.randrange(3),
        }
        for n in range(rng.randint(60, 140))
    ]


def _as_csv(rows, path):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


FORMS = {
    "csv": _as_csv,
    "jsonl": lambda rows, path: path.write_text("".join(f"{json.dumps(row)}\n" for row in rows)),
    "parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=16),
}


def uneven(row):
    """A map that drops, keeps, repeats and fails."""
    if row["n"] % 29 == 28:
        raise ValueError("unlucky")
    return [row] * ((row["n"] + 1) % 4)


@dataclass
class Chooser:
    """What a step's settings are drawn with."""

    rng: random.Random
    schema: object
    folder: Path

    def column(self, *types, lists=False):
        """Raises IndexError where there is none. With `lists` None, it may hold lists or single values."""
        features = (f for f in self.schema.features if f.name != "n" and (not types or f.type in types))
        return self.rng.choice([f.name for f in features if lists in (None, bool(f.shape))])

    def maybe(self, **settings):
        return {name: value for name, value in settings.items() if self.rng.random() < 0.5}

    def number(self):
        return self.column("int64", "float32")

    def tokenizer(self):
        return tokenizers.train(self.folder / "tokenizer.json")


def _expression(draw):
    name, number = draw.column("string"), draw.number()
    return draw.rng.choice(
        [
            {name: f"lower({name})"},
            {number: f"({number} * 3) % 10"},
            {"more": f"CAST({number} * 1e4 AS INTEGER)"},
        ]
    )


def _other_table(draw):
    """It has one row for most users."""
    rows = [
        {"user": user, "day": draw.rng.randrange(12), "stars": draw.rng.randrange(4)}
        for user in [*_USERS[:3], *draw.rng.sample(_USERS[3:], 20)]
    ]
    form = draw.rng.choice(list(FORMS))
    FORMS[form](rows, path := draw.folder / f"other-{draw.rng.getrandbits(40)}.{form}")
    return str(path)


def _join(draw):
    settings = {"table": _other_table(draw), "by": "user", "prefix": f"j{len(draw.schema.features)}_"}
    return settings | draw.maybe(time="day", unmatched=draw.rng.choice(["drop", "reject"]))


def _window(draw):
    is_own, prefix = draw.rng.random() < 0.6, f"w{len(draw.schema.features)}_"
    column = draw.number() if is_own else "stars"
    values = {"rows": "count", "sum": f"sum({column})", "last": f"last({column}, 3)"}
    settings = {"by": "user", "time": "day", "within": 1, "values": values, "prefix": prefix}
    return settings if is_own else settings | {"table": _other_table(draw)}


def _chat(draw):
    settings = {"column": "talk", "tokenizer": chats.write_model(draw.folder / "model")}
    return settings | draw.maybe(loss=draw.rng.choice(["last", "all"]))


def _pack(draw):
    if any(feature.name == "labels" for feature in draw.schema.features):
        return {"columns": ["input_ids", "labels"], "length": 48} | draw.maybe(overlong="drop")
    settings = {"column": draw.column("int64", lists=True), "length": 8}
    return settings | draw.maybe(method="fit", overlong=draw.rng.choice(["drop", "reject"]))


SETTINGS = {
    "join": _join,
    "history": _window,
    "future": _window,
    "where": lambda draw: f"{draw.number()} <> {draw.rng.randrange(3)}",
    "derive": _expression,
    "select": lambda draw: ["n", *(f.name for f in draw.schema.features[1:] if draw.rng.random() < 0.8)],
    "drop": lambda draw: [draw.column(lists=None)],
    "sample": lambda draw: {"rate": 0.8} | draw.maybe(key=draw.column(), where=f"{draw.number()} > 1"),
    "dedup": lambda draw: draw.maybe(
        by=[draw.column(lists=None), draw.column()], keep="last", order_by=draw.column()
    ),
    "vocabulary": lambda draw: (
        {"columns": [draw.column("string", "int64", lists=None)]} | draw.maybe(min_count=4, max_size=2)
    ),
    "hash": lambda draw: {"columns": [draw.column("string", "int64", lists=None)], "buckets": 2},
    "standardize": lambda draw: {"columns": [draw.column("int64", "float32", lists=None)]},
    "bucketize": lambda draw: {"columns": [draw.column("int64", "float32", lists=None)], "buckets": 2},
    "group": lambda draw: (
        {"by": draw.column("string")} | draw.maybe(order_by=draw.column(), keep_last=3, first=draw.number())
    ),
    "tokenize": lambda draw: {"column": draw.column("string"), "tokenizer": draw.tokenizer()},
    "chat": _chat,
    "pack": _pack,
}


def _by_declared_options(name, draw):
    """A whole number where one is wanted, and otherwise a column's name."""
    required = (option for option in step_class(name).declared() if option.default is REQUIRED)
    return {option.name: 3 if _is_integer(option) else draw.column() for option in required}


def _is_integer(option):
    return option.kind.json_schema.get("type") == "integer"


def _talk(draw):
    """A step that makes conversations, of which some have no answer."""
    asked, role = draw.column("string"), f"if({draw.number()} = 2, 'user', 'assistant')"
    turns = f"[{{'role': 'user', 'content': {asked}}}, {{'role': {role}, 'content': 'the rain'}}]"
    return {"derive": {"talk": f"CAST(to_json({turns}) AS VARCHAR)"}}


def draw_step(name, draw):
    return {name: SETTINGS[name](draw) if name in SETTINGS else _by_declared_options(name, draw)}


def _draw_options(rng):
    options = {"split": "train=2,test=1"} if rng.random() < 0.85 else {}
    if options and rng.random() < 0.5:
        options["split_key"] = rng.choice(["user", "user", "user,y", "price"])
    if options and rng.random() < 0.3:
        options["stratify"] = "y"
    if not options or rng.random() < 0.3:
        options["split_where"] = f"{RULED}: day >= 7"
    return options


@dataclass(frozen=True)
class Job:
    folder: Path
    rows: list
    form: str
    steps: list
    splitting: dict
    map: object
    shuffle: bool

    @property
    def input(self):
        return self.folder / f"table.{self.form}"

    @property
    def writing(self):
        return self.splitting | {"shuffle": self.shuffle, "max_rejects": 1000}

    def with_steps(self, steps):
        return dataclasses.replace(self, steps=list(steps))

    def schemas(self):
        """Before each step, and after the last. Raises UsageError where the job is refused."""
        schemas, steps = [load_schema({"features": TYPES})], parse_steps(self.steps)
        scan = Scan(((Stage(Conform(schemas[0]), schemas[0]),),), columns=tuple(TYPES))
        other = load_schema({"features": {"user": "string", "day": "int64", "stars": "int64"}})
        steps = [step.with_table(schema=other) if table_in(step) else step for step in steps]
        bind(scan, plan_of(steps, SplitOptions.of(self.splitting)))
        for step in steps:
            schemas.append(step.schema(schemas[-1]))
        return schemas

    def run(self, name, **options):
        output = self.folder / name
        options = {"steps": self.steps, "map": self.map, "workers": 1} | self.writing | options
        shardwright.convert(self.input, output, **options)
        return output

    def leaves_rows(self, name):
        """Runs it. A drawn chain may leave no row, none to fit on, or a list that pack would lose."""
        try:
            return bool(self.run(name))
        except ShardwrightError as error:
            if re.search("no rows|No row is left|has a value for each token", str(error)):
                return False
            raise


def draw_job(folder, lead, round):
    """A job that has the step `lead`, and whose dataset then lies in `written`."""
    rng = random.Random(f"{lead} {round}")
    rows, form = draw_table(rng), rng.choice(list(FORMS))
    for _ in range(2000):
        names = rng.choices(list(STEPS), k=rng.randrange(4))
        names.insert(rng.randint(0, len(names)), lead)
        mapping = uneven if rng.random() < 0.3 else None
        job = Job(folder, rows, form, [], _draw_options(rng), mapping, rng.random() < 0.7)
        try:
            for name in names:
                schema = dataclasses.replace(job, splitting={}).schemas()[-1]
                draw = Chooser(rng, schema, folder)
                before = [_talk(draw)] if name == "chat" else []
                job = job.with_steps([*job.steps, *before, draw_step(name, draw)])
            job.schemas()
        except (UsageError, IndexError):
            continue
        FORMS[form](rows, job.input)
        if job.leaves_rows("written"):
            return job
    raise AssertionError(f"No job could be drawn with the step {lead}. Give it an entry in SETTINGS.")
