"""Nothing at or after a row's time is in its history. Plain Python says what each of the three steps adds."""

import math
import os
import random

import pytest

from shardwright.shuffle import groups
from tests.laws.drawing import FORMS
from tests.support.steps import run_steps

ROUNDS = range(2 * int(os.environ.get("LAW_ROUNDS", 1)))
FUNCTIONS = {
    "count": len,
    "sum(amount)": lambda seen: math.fsum(filled(seen, "amount")),
    "sum(n)": lambda seen: sum(filled(seen, "n")),
    "mean(amount)": lambda seen: math.fsum(v) / len(v) if (v := filled(seen, "amount")) else None,
    "min(amount)": lambda seen: min(filled(seen, "amount"), default=None),
    "max(n)": lambda seen: max(filled(seen, "n"), default=None),
    "first(item)": lambda seen: seen[0]["item"] if seen else None,
    "last(amount)": lambda seen: seen[-1]["amount"] if seen else None,
    "first(n, 2)": lambda seen: filled(seen, "n")[:2],
    "last(item, 4)": lambda seen: filled(seen, "item")[-4:],
}
VALUES = {f"v{number}": text for number, text in enumerate(FUNCTIONS)}


def filled(rows, column):
    return [row[column] for row in rows if row[column] is not None]


def draw_rows(rng, unit):
    """One key has most of them, and times often tie."""

    def or_gap(value):
        return value if rng.random() < 0.93 else None

    return [
        {
            "n": n * rng.choice([1, -(2**40)]),
            "user": or_gap(rng.choice(["hot"] * 12 + list("abcdef"))),
            "t": or_gap((time := rng.randrange(-20, 40)) * unit),
            "known": or_gap((time + rng.choice([0, 0, 0, 1, 9, -2])) * unit),
            "amount": or_gap(rng.choice([0.1, 2.5, -7.25, 1e-9, 1e15, rng.random()])),
            "item": or_gap(rng.choice("xyz")),
        }
        for n in range(rng.randint(150, 250))
    ]


def seen_by(row, table, name, settings):
    now, reach = row["t"], settings.get("within", math.inf)

    def is_seen(other):
        if None in (row["user"], now, other["t"]) or row["user"] != other["user"]:
            return False
        if "known_at" in settings and (other["known"] is None or other["known"] > now):
            return False
        if other["t"] == now:
            return name == "join" or (name == "future" and "table" in settings)
        return now < other["t"] <= now + reach if name == "future" else now - reach <= other["t"] < now

    return sorted(filter(is_seen, table), key=lambda other: other["t"])


def judged(rows, table, name, settings):
    end = max(filled(table, "t"))
    for row in rows:
        seen = seen_by(row, table, name, settings)
        if name == "join":
            yield row | {f"its_{c}": seen[-1][c] if seen else None for c in ("n", "amount", "item")}
        elif name == "history" or row["t"] is None or row["t"] + settings.get("within", -math.inf) <= end:
            yield row | {value: FUNCTIONS[text](seen) for value, text in VALUES.items()}


def draw_case(name, round, folder):
    rng = random.Random(f"{name} {round}")
    unit = rng.choice([1, 0.25])
    rows, settings = draw_rows(rng, unit), {"by": "user", "time": "t"}
    settings |= {"prefix": "its_", "columns": "n,amount,item"} if name == "join" else {"values": VALUES}
    settings |= {"within": rng.choice([0, 3, 30]) * unit} if rng.random() < 0.7 else {}
    settings |= {"known_at": "known"} if name != "future" and round % 2 else {}
    if name != "join" and round % 4 in (0, 3):
        return rows, rows, settings
    form = rng.choice(list(FORMS))
    FORMS[form](table := draw_rows(rng, unit), path := folder / f"other.{form}")
    return rows, table, settings | {"table": str(path)}


def in_small_blocks(monkeypatch):
    monkeypatch.setattr(groups, "BROADCAST_BYTES", 0)
    monkeypatch.setattr(groups, "LOAD_BYTES", 2000)
    monkeypatch.setattr(groups, "_MOST_LOCAL_PARTS", 2)


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("name", ["join", "history", "future"])
def test_each_step_adds_what_plain_python_does(name, round, tmp_path, monkeypatch):
    rows, table, settings = draw_case(name, round, tmp_path)
    whole = run_steps(rows, {name: settings}).rows
    expected = list(judged(rows, table, name, settings))
    sums = ("v1", "v3")
    assert whole == [
        {
            key: pytest.approx(value, rel=1e-14) if key in sums and value else value
            for key, value in row.items()
        }
        for row in expected
    ]
    in_small_blocks(monkeypatch)
    assert run_steps(rows, {name: settings}, chunk_rows=60).rows == whole


@pytest.mark.parametrize("round", [round for round in ROUNDS if round % 4 in (0, 3)])
def test_changing_rows_at_or_after_a_time_leaves_the_history_up_to_it(round, tmp_path):
    rows, _, settings = draw_case("history", round, tmp_path)
    settings = {name: value for name, value in settings.items() if value}  # A window of 0 shows nothing.
    rng, time = random.Random(round), sorted(filled(rows, "t"))[len(rows) // 2]
    changed = [
        row if row["t"] is None or row["t"] < time else row | {"amount": rng.random() * 1e30, "item": "new"}
        for row in rows
    ]
    changed += [row | {"t": time + rng.randrange(2)} for row in rng.sample(rows, 50)]
    before, after = (
        [[row[name] for name in VALUES] for row in made[: len(rows)] if (row["t"] or 0) <= time]
        for made in (run_steps(each, {"history": settings}).rows for each in (rows, changed))
    )
    assert after == before
    assert any(values[0] for values in before)
