"""Files on a web server that serves byte ranges. They can be read, but not listed or written."""

import time
from collections.abc import Mapping

import requests
import urllib3

from shardwright.storage.base import Stat
from shardwright.storage.remote.store import Refusal, Service, range_header

_ATTEMPTS = 5
_LONGEST_WAIT = 300  # In seconds.
_TRANSIENT = (408, 429, 500, 502, 503, 504)


class Web(Service):
    credentials = "A password for the host is taken from ~/.netrc."

    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"

    def head(self, url: str) -> Stat:
        headers = self._request("HEAD", url)[0]
        if "Content-Length" not in headers:
            raise Refusal(None, "the server does not tell its size. Download it first")
        return Stat(url, int(headers["Content-Length"]), _version(headers))

    def get(self, url: str) -> bytes:
        return self._request("GET", url)[1]

    def get_range(self, stat: Stat, start: int, end: int) -> bytes:
        headers, data = self._request("GET", stat.url, None if end - start == stat.size else (start, end))
        if _version(headers) != stat.version:
            raise Refusal(412)
        return data

    def _read_only(self) -> Exception:
        return Refusal(None, "a web address can only be read. Write to a path, gs://, s3:// or az://")

    def _request(
        self, method: str, url: str, span: tuple[int, int] | None = None, attempt: int = 1
    ) -> tuple[Mapping[str, str], bytes]:
        headers, wait = {"Range": range_header(*span)} if span else {}, 0.1 * 2**attempt
        try:
            with self._session.request(
                method, url, headers=headers, timeout=(30, 120), stream=True
            ) as answer:
                if not answer.ok:
                    wait = max(wait, _seconds_asked(answer.headers))
                    detail = f"it asks for a wait of {wait:,.0f} s" if wait > _LONGEST_WAIT else ""
                    raise Refusal(answer.status_code, detail)
                if span and answer.status_code != 206:
                    raise Refusal(None, "the server gives no byte ranges. Download it first")
                return answer.headers, answer.raw.read()
        except Exception as error:
            is_lasting = isinstance(error, Refusal) and error.status not in _TRANSIENT
            if is_lasting or attempt == _ATTEMPTS or wait > _LONGEST_WAIT:
                raise
        time.sleep(wait)
        return self._request(method, url, span, attempt + 1)


def _seconds_asked(headers: Mapping[str, str]) -> float:
    try:
        return urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0


def _version(headers: Mapping[str, str]) -> str:
    return headers.get("ETag") or headers.get("Last-Modified") or ""
