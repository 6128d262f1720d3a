"""Holding SQL to one expression that sees its own row alone, by the parser's tree and DuckDB's settings."""

import functools
import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardwright.errors import suggest

if TYPE_CHECKING:  # It takes a while to import, which a job with no SQL is spared.
    import duckdb

Node = dict[str, Any]

_SETTINGS = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # Each worker has its own.
    "async_threads": 0,  # With any, a process that forks crashes as its child drops the connection.
}
_local = threading.local()
_OTHER_ROWS = "an expression sees its own row alone"
_REFUSED_NODES = {
    "SUBQUERY": f"it has a subquery, and {_OTHER_ROWS}",
    "WINDOW": f"it has a window, and {_OTHER_ROWS}",
    "STAR": "it has a * for columns. Name each one",
    "PARAMETER": "it has a parameter. Write the value itself",
    "POSITIONAL_REFERENCE": "it gives a column by its position. Write its name",
}
# DuckDB calls these consistent, though they depend on the clock, the release or the catalog.
_UNSTEADY = {"version", "alias", "json_serialize_plan", "index_key"}
# These are parsed as columns.
UNSTEADY_WORDS = {
    *("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"),
    *("current_catalog", "current_role", "current_schema", "current_user", "session_user", "user"),
}


class SqlError(ValueError):
    """What DuckDB says is wrong, as a clause."""


@contextmanager
def connection() -> Iterator["duckdb.DuckDBPyConnection"]:
    """DuckDB, shut off from files, the network, extensions and the machine's time zone."""
    import duckdb

    if getattr(_local, "process", None) != os.getpid():
        made = duckdb.connect(config=dict(_SETTINGS))  # type: ignore[arg-type]
        made.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET lock_configuration = true")
        _local.connection, _local.process = made, os.getpid()
    try:
        yield _local.connection
    except duckdb.Error as error:
        raise SqlError(message_of(error)) from None


def message_of(error: Exception) -> str:
    """Without the kind of error, and without the query that DuckDB quotes below it."""
    return str(error).partition("\n")[0].partition("Error: ")[2].rstrip(".! ") or type(error).__name__


def unsteady(name: str) -> ValueError:
    return ValueError(f"{name} could give another result on each run. Write the value itself")


def parse_sql(text: str) -> Node:
    """Raises ValueError with a clause that says what is wrong."""
    parsed = _serialized(f"SELECT {text}\n")
    if parsed["error"]:
        raise ValueError(parsed["error_message"])
    first, *more = (statement["node"] for statement in parsed["statements"])
    plain = _serialized("SELECT 1")["statements"][0]["node"]
    chosen: list[Node] = first.get("select_list", ())
    if more or first | {"select_list": 0} != plain | {"select_list": 0} or len(chosen) > 1:
        raise ValueError("expected one expression, and not a query")
    if chosen[0].get("alias") or text.rstrip().endswith(";"):
        raise ValueError("expected one expression, with nothing after it")
    return chosen[0]


def sql_of(node: Node) -> str:
    tree = _serialized("SELECT 1")
    tree["statements"][0]["node"]["select_list"] = [node | {"alias": ""}]
    return str(_query("SELECT json_deserialize_sql(?)", json.dumps(tree))[0][0]).removeprefix("SELECT ")


def check(root: Node) -> None:
    for node in nodes_in(root):
        if node["class"] in _REFUSED_NODES:
            raise ValueError(_REFUSED_NODES[node["class"]])
        if node["class"] == "FUNCTION":
            _check_function(function_of(node), len(node["arguments"]) + bool(_receiver(node)))


def nodes_in(root: Node) -> list[Node]:
    return [root, *(node for child in _within(list(root.values())) for node in nodes_in(child))]


def references(node: Node) -> list[tuple[Node, list[str]]]:
    """Each node that names a column, with its list of names, of which the column's is the first."""
    names = node["column_names"] if node["class"] == "COLUMN_REF" else _receiver(node)
    below = [found for child in _within(list(node.values())) for found in references(child)]
    if node["class"] == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
        own = {name.lower() for name in names_in(node["lhs"])}
        return [(inner, names) for inner, names in below if names[0].lower() not in own]
    return [(node, names), *below] if names else below


def names_in(root: Node) -> list[str]:
    """The columns that it names, as it spells them."""
    return list(dict.fromkeys(names[0] for _, names in references(root)))


def replace(node: Node, text: str) -> None:
    alias = node.get("alias", "")
    node.clear()
    node.update(parse_sql(text), alias=alias)


def children(node: Node) -> list[Node]:
    """The expressions right below it, in the order in which they are written."""
    return [child for child in _within(list(node.values())) if child["class"] != "TYPE"]


def function_of(node: Node) -> str:
    return str(node.get("function_name", "")).lower()


def column_of(node: Node) -> str:
    return str(node["column_names"][0]) if node["class"] == "COLUMN_REF" else ""


def text_of(node: Node) -> str | None:
    """Of a constant in quotes."""
    literal = node.get("literal", {})
    return literal.get("text", "") if literal.get("kind") == "STRING" else None


@functools.cache
def is_for_text(function: str) -> bool:
    """Whether all its forms work on text or on anything, so that it never wants a date or a number."""
    forms = [set(form[3]) for form in _functions().get(function, ())]
    has_times = any(str(type).startswith(("DATE", "TIME", "INTERVAL")) for form in forms for type in form)
    return not has_times and any(form & {"VARCHAR", "ANY"} for form in forms)


@functools.lru_cache(maxsize=1024)
def _query(text: str, *parameters: str) -> list[tuple[Any, ...]]:
    with connection() as duck:
        return duck.execute(text, parameters).fetchall()


def _serialized(statement: str) -> Node:
    return dict(json.loads(_query("SELECT json_serialize_sql(?)", statement)[0][0]))


def _receiver(node: Node) -> list[str]:
    """The parser takes the column in `city.upper()` for a schema. Its own rewrites name the schema main."""
    path: list[str] = node["qualified_name"]["path"] if node["class"] == "FUNCTION" else []
    return path if len(path) > 1 and path[0] != "main" else []


def _within(tree: Any) -> list[Node]:
    """The outermost nodes in a part of the parser's JSON."""
    if isinstance(tree, dict):
        return [tree] if "class" in tree else _within(list(tree.values()))
    return [node for branch in tree for node in _within(branch)] if isinstance(tree, list) else []


@functools.cache
def _functions() -> dict[str, list[tuple[str, str | None, str | None, list[str]]]]:
    """For each name: the kind, stability, macro and parameter types of each of its forms."""
    columns = "function_name, function_type, stability, macro_definition, parameter_types"
    found = defaultdict(list)
    for name, *form in _query(f"SELECT {columns} FROM duckdb_functions()"):
        found[name.lower()].append(tuple(form))
    return dict(found)


@functools.cache
def _check_function(name: str, arguments: int) -> None:
    if name not in _functions():
        close = suggest(name, _functions(), "functions")
        raise ValueError(f"there is no function {name}(){f'. {close}' if close.startswith('Did') else ''}")
    forms = [form for form in _functions()[name] if form[0] in ("scalar", "macro")]
    if not forms:
        raise ValueError(f"{name}() works on many rows, and {_OTHER_ROWS}")
    # Forms that take a time zone are consistent only within a query, but ours is fixed.
    stabilities = {stability for kind, stability, *_ in forms if kind == "scalar"}
    is_steady = not stabilities or "CONSISTENT" in stabilities or name == "make_timestamptz"
    if not is_steady or name in _UNSTEADY or (name, arguments) == ("age", 1):
        raise unsteady(f"{name}()")
    for _, _, macro, _ in forms:
        for node in nodes_in(parse_sql(macro)) if macro else ():
            if column_of(node).lower() in UNSTEADY_WORDS or node["class"] in ("SUBQUERY", "WINDOW"):
                raise unsteady(f"{name}()")
            if node["class"] == "FUNCTION" and (inner := function_of(node)) != name:
                _check_function(inner, len(node["arguments"]))
