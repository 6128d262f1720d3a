"""Files on a web server that serves byte ranges. They can be read, but not listed or written."""

from collections.abc import Iterator, Mapping

import requests
import urllib3

from shardwright.storage.base import Stat
from shardwright.storage.remote.store import TRANSIENT, Refusal, Service, range_header

_LONGEST_WAIT = 300  # In seconds.
_TIMEOUTS = (30, 120)  # To connect, and between bytes.


class Web(Service):
    credentials = "A password for the host is taken from ~/.netrc."

    def __init__(self, scheme: str) -> None:
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"

    def head(self, url: str) -> Stat:
        headers = self._request("HEAD", url)[0]
        if "Content-Length" not in headers:
            raise Refusal(None, "the server does not tell its size. Download it first")
        return Stat(url, int(headers["Content-Length"]), _version(headers))

    def list(self, prefix: str, deep: bool, page: int) -> Iterator[Stat]:
        return iter(())

    def get(self, url: str) -> bytes:
        return self._request("GET", url)[1]

    def get_range(self, stat: Stat, start: int, end: int) -> bytes:
        wanted = {} if end - start == stat.size else {"Range": range_header(start, end)}
        headers, data = self._request("GET", stat.url, **wanted)
        if _version(headers) != stat.version:
            raise Refusal(412)
        return data

    def _read_only(self, url: str) -> Exception:
        return Refusal(None, "a web address can only be read. Write to a path, gs://, s3:// or az://")

    def _request(self, method: str, url: str, **headers: str) -> tuple[Mapping[str, str], bytes]:
        def attempt() -> tuple[Mapping[str, str], bytes]:
            with self._session.request(method, url, headers=headers, timeout=_TIMEOUTS, stream=True) as got:
                if not got.ok:
                    raise _refusal(got)
                if "Range" in headers and got.status_code != 206:
                    raise Refusal(None, "the server gives no byte ranges. Download it first")
                return got.headers, got.raw.read()

        return self._retrying(attempt, wait=0.2)


def _refusal(answer: requests.Response) -> Refusal:
    try:
        wait = urllib3.Retry().parse_retry_after(answer.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        wait = 0
    if wait > _LONGEST_WAIT:
        return Refusal(answer.status_code, f"it asks for a wait of {wait:,.0f} s")
    return Refusal(answer.status_code, retry_after=wait if answer.status_code in TRANSIENT else None)


def _version(headers: Mapping[str, str]) -> str:
    return headers.get("ETag") or headers.get("Last-Modified") or ""
