"""The little that must be known of a query's text, and the quoting of what we write into one."""

import re
from collections.abc import Iterator

from shardwright.errors import UsageError
from shardwright.storage.dated import Pattern, is_dated

_PLAIN, _ESCAPED = r"'(?:[^']|'')*'", r"'(?:[^'\\]|\\.|'')*'"
_NAME = r'"(?:[^"]|"")*"'
# For each dialect: how a comment to the end of the line starts, and what is quoted.
_DIALECTS = {
    "postgres": ("--", rf"[eE]{_ESCAPED}|{_PLAIN}|{_NAME}|\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$"),
    "sqlite": ("--", rf"{_PLAIN}|{_NAME}|`[^`]*`|\[[^\]]*\]"),
    "snowflake": ("--|//", rf"{_ESCAPED}|{_NAME}|\$\$.*?\$\$"),
    "bigquery": ("--|#", r"""(?P<quote>'{3}|"{3}|['"`])(?:\\.|[^\\])*?(?P=quote)"""),
}
_WRITING = re.compile(r" ; | AS PROCEDURE |(?<! \.)(?<! AS) (INSERT|UPDATE|DELETE|INTO) (?!\()")
_PLACEHOLDER = r"\{(?:YYYY|MM|DD|SPAN)(?::\d+)?\}"


def _tokens(query: str, dialect: str) -> Iterator[re.Match[str]]:
    """All but spaces and comments. A date's placeholders are one token, with the signs between them."""
    line, quoted = _DIALECTS[dialect]
    date = rf"(?P<date>{_PLACEHOLDER}(?:[-/.]{_PLACEHOLDER})+)"
    pattern = rf"(?P<comment>(?:{line})[^\r\n]*|/\*.*?\*/)|{quoted}|{date}|\w[\w$]*|->>|\S"
    return (token for token in re.finditer(pattern, query, re.DOTALL) if not token["comment"])


def _outermost(query: str, dialect: str) -> str:
    """Its tokens in capitals with spaces around them, less all that is quoted or within brackets."""
    words, depth = [], 0
    for token in _tokens(query, dialect):
        depth -= token[0] == ")"
        if depth <= 0 or token[0] == ";":
            words.append("?" if token[0][0] in "'\"`$" or token[0][-1] in "']" else token[0].upper())
        depth += token[0] == "("
    return f" {' '.join(words)} "


def single_select(query: str, dialect: str) -> str:
    """The query without final semicolons and comments, so that it can stand within another."""
    query = query[: max((token.end() for token in _tokens(query, dialect) if token[0] != ";"), default=0)]
    words = _outermost(query, dialect)
    is_chained = dialect == "snowflake" and " ->> " in words
    if is_chained or _WRITING.search(words) or not re.match(r" (SELECT|WITH|VALUES|TABLE|FROM|\() ", words):
        raise UsageError("--query must be a single SELECT, since a database is only read.")
    return query


def is_ordered(query: str, dialect: str) -> bool:
    return " ORDER BY " in _outermost(query, dialect)


def for_span(query: str, dialect: str, span: int) -> str:
    """Placeholders become digits. A bare date gets quotes, since 2026-03-01 would be a subtraction."""
    for token in reversed([token for token in _tokens(query, dialect) if token["date"]]):
        query = f"{query[: token.start()]}'{token[0]}'{query[token.end() :]}"
    return Pattern(query).fill(span) if is_dated(query) else query


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quoted_table(table: str, dialect: str) -> str:
    """Dots part a schema from its table, unless they are in double quotes."""
    parts = [table] if dialect == "sqlite" else re.findall(rf"{_NAME}(?=\.|$)|[^.]+", table)
    if dialect == "snowflake":  # It keeps in capitals every name that was made without quotes.
        parts = [part.upper() if re.fullmatch(r"[A-Za-z_][\w$]*", part) else part for part in parts]
    return ".".join(part if re.fullmatch(_NAME, part) else quoted(part) for part in parts)
