"""A database's URL loses its secrets as it is parsed, so that nothing later can print or store them."""

import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote, unquote

from shardwright.errors import UsageError

_URL = re.compile(r"((?:[\w-]+=)?)(postgres(?:ql)?|snowflake)(?:\+\w+)?://(.*?)/*", re.DOTALL)
# A password may hold any character unescaped, so it ends at the last @ before the parameters. Digits that
# only a path and parameters follow are a port.
_LOGIN = re.compile(r"([^:/?\[]*):(?!\d+(?:/[^@?]*)?\?)((?:(?!@[^@?]*\?\w+=).)*)@(.*)", re.DOTALL)
_SECRET = re.compile(r"\w*(password|passcode|token|secret|privatekey)=.*", re.IGNORECASE | re.DOTALL)
# JDBC's, ODBC's and libpq's own ways to name a database, which would pass for the path of a file.
_CONNECTION_STRING = re.compile(r"^([\w-]+=)?jdbc:|[\s;](password|pwd) *=", re.IGNORECASE)

_PLACEHOLDER = re.compile(r"\{[A-Z]+(?::\d+)?\}")  # Of a dated URL.

# For each URL as it is shown: the whole one, and its secrets. Only this process connects, so none travels.
# The outermost map is for steps and transforms, which are made before the job that runs them.
_OUTSIDE_JOBS = ChainMap[str, tuple[str, list[str]]]()
_given = ContextVar("logins", default=_OUTSIDE_JOBS)


@contextmanager
def forgetting_passwords() -> Iterator[None]:
    """Those that are parsed within reach no later job, and none in another thread."""
    token = _given.set(_given.get().new_child())
    try:
        yield
    finally:
        _given.reset(token)


def without_password(text: str) -> str:
    """Of an INPUT or a SPLIT=INPUT. The location of a file stays as it is."""
    if not (found := _URL.fullmatch(text)):
        if _CONNECTION_STRING.search(text):
            raise UsageError("Name a database by its URL, such as postgresql://USER@HOST:PORT/DATABASE.")
        return text
    split, scheme, whole = found.groups()
    shown, secrets = whole, []
    if login := _LOGIN.fullmatch(whole):
        user, password, place = login.groups()
        shown, whole = f"{user}@{place}", f"{user}:{quote(unquote(password), safe='')}@{place}"
        secrets.append(password)
    place, _, parameters = shown.partition("?")
    secrets += [each.partition("=")[2] for each in parameters.split("&") if _SECRET.fullmatch(each)]
    kept = "&".join(each for each in parameters.split("&") if not _SECRET.fullmatch(each))
    url = f"{scheme}://{place}{'?' * bool(kept)}{kept}".rstrip("/")
    if secrets:
        _given.get()[url] = f"{scheme}://{whole}", secrets
    return split + url


@forgetting_passwords()
def without_logins(text: str) -> str:
    """For text that could not be parsed, and may hold such URLs anywhere."""
    return re.sub(r"(postgres|snowflake)[\w+]*://\S+", lambda url: without_password(url[0]), text)


def with_password(url: str) -> str:
    return _login_for(url)[0]


def masked(message: str, url: str) -> str:
    """For what a driver says, which may quote the URL."""
    for secret in filter(None, _login_for(url)[1]):
        for spelling in (secret, unquote(secret), quote(unquote(secret), safe="")):
            message = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", message)
    return message


def _login_for(url: str) -> tuple[str, list[str]]:
    """A dated URL was parsed with its placeholders, which have been filled since."""
    if url in (given := _given.get()):
        return given[url]
    for shown, (whole, secrets) in list(given.items()):
        if found := re.fullmatch(r"(\d+)".join(map(re.escape, _PLACEHOLDER.split(shown))), url):
            for number in found.groups():
                whole = _PLACEHOLDER.sub(number, whole, count=1)
            return whole, secrets
    return url, []
