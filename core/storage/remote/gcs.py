"""Google Cloud Storage, through gcsfs. An unfinished upload is not billed there, and ends by itself."""

import logging
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError

from shardwright.storage.base import Stat
from shardwright.storage.remote.store import Refusal, Service, bucket_and_key, range_header

_PART_BYTES = 16 << 20

# gcsfs logs a traceback, with the request's address, for each error that it then raises.
logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)


class Gcs(Service):
    credentials = "Set GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login"

    def __init__(self, scheme: str) -> None:
        self._fs = GCSFileSystem(
            token="anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None,
            use_listings_cache=False,
            skip_instance_cache=True,
            requests_timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=120),
        )
        self._root = self._fs.base.removesuffix("/storage/v1/")

    def explain(self, error: Exception) -> Refusal:
        if isinstance(error, FileExistsError):
            return Refusal(412)
        if isinstance(error, HttpError) and str(error.code).isdigit():
            return Refusal(int(error.code))
        if str(error).startswith("Forbidden"):
            return Refusal.denied(str(error))
        if str(error).startswith("Bad Request"):
            return Refusal(400)
        if type(error).__module__.startswith("google.auth"):
            return Refusal(401, type(error).__name__)
        return super().explain(error)

    def head(self, url: str) -> Stat:
        return _describe(self._fs.call("GET", _object(url), json_out=True))

    def list(self, prefix: str, deep: bool, page: int) -> Iterator[Stat]:
        bucket, key = bucket_and_key(prefix)
        request = {"prefix": key or None, "maxResults": page, "delimiter": None if deep else "/"}
        while True:
            answer = self._fs.call("GET", "b/{}/o", bucket, json_out=True, **request)
            yield from map(_describe, answer.get("items", ()))
            for folder in answer.get("prefixes", ()):
                yield Stat(f"gs://{bucket}/{folder}", 0, "")
            if not answer.get("nextPageToken"):
                return
            request["pageToken"] = answer["nextPageToken"]

    def get(self, url: str) -> bytes:
        return bytes(self._download(url)[1])

    def get_range(self, stat: Stat, start: int, end: int) -> bytes:
        wanted = {"Range": range_header(start, end)}
        headers, data = self._download(stat.url, headers=wanted, ifGenerationMatch=stat.version)
        if headers.get("x-goog-stored-content-encoding") == "gzip":
            raise Refusal(
                None,
                "it is stored with Content-Encoding: gzip, for which the server gives no ranges. "
                "Run: gcloud storage objects update --clear-content-encoding",
            )
        return bytes(data)

    def put(self, url: str, data: bytes) -> None:
        if not data:  # Emulators refuse a plain upload with no body.
            self._fs.pipe_file(url, data)
            return
        bucket, key = bucket_and_key(url)
        upload = self._root + "/upload/storage/v1/b/{}/o"
        headers = {"Content-Type": "application/octet-stream"}
        self._fs.call("POST", upload, bucket, uploadType="media", name=key, headers=headers, data=data)

    def put_file(self, url: str, path: str) -> None:
        self._fs.put_file(path, url, chunksize=_PART_BYTES)

    def copy(self, source: str, target: str) -> None:
        self._fs.cp_file(source, target)

    def delete(self, url: str, version: str | None) -> None:
        self._fs.call("DELETE", _object(url), ifGenerationMatch=version)

    def _download(self, url: str, **request: Any) -> Any:
        return self._fs.call(
            "GET", f"{self._root}/download/storage/v1/{_object(url)}", alt="media", **request
        )


def _object(url: str) -> str:
    bucket, key = bucket_and_key(url)
    return f"b/{quote(bucket, safe='')}/o/{quote(key, safe='')}"


def _describe(found: dict[str, Any]) -> Stat:
    return Stat(f"gs://{found['bucket']}/{found['name']}", int(found["size"]), str(found["generation"]))
