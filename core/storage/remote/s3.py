"""Amazon S3 and its likes, through s3fs."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import botocore.exceptions
import s3fs
from fsspec.asyn import sync

from shardwright.storage.base import Stat
from shardwright.storage.remote.store import Refusal, Service, bucket_and_key, range_header

_BODY_ATTEMPTS = 5
_PART_BYTES = 16 << 20
_COPIED_PART_BYTES = 128 << 20
_MOST_PARTS = 10_000
_PARALLEL_PARTS = 4


class S3(Service):
    credentials = "Check AWS_PROFILE, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the machine's role."

    def __init__(self, scheme: str) -> None:
        self._fs = s3fs.S3FileSystem(
            use_listings_cache=False, skip_instance_cache=True, config_kwargs={"max_pool_connections": 64}
        )
        self._unfinished: dict[str, str] = {}  # This process's uploads in parts: their URLs, by id.

    def explain(self, error: Exception) -> Refusal:
        cause = error.__cause__ or error
        if isinstance(cause, botocore.exceptions.ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            fault = cause.response.get("Error", {})
            if status == 403 and fault.get("Code") in ("AccessDenied", "403"):
                return Refusal.denied(fault.get("Message", ""))
            return Refusal(status, "" if fault.get("Code") == str(status) else fault.get("Code", ""))
        if isinstance(error, botocore.exceptions.ParamValidationError):
            return Refusal(None, "that is not a valid bucket and key")
        if any(word in type(error).__name__ for word in ("Credential", "Profile", "Token")):
            return Refusal(401, type(error).__name__)
        return super().explain(error)

    def head(self, url: str) -> Stat:
        found = self._fs.call_s3("head_object", **_address(url))
        return Stat(url, found["ContentLength"], found["ETag"].strip('"'))

    def list(self, prefix: str, deep: bool, page: int) -> Iterator[Stat]:
        bucket, key = bucket_and_key(prefix)
        request = {"Bucket": bucket, "Prefix": key, "MaxKeys": page} | ({} if deep else {"Delimiter": "/"})
        while True:
            answer = self._fs.call_s3("list_objects_v2", **request)
            for found in answer.get("Contents", ()):
                yield Stat(f"s3://{bucket}/{found['Key']}", found["Size"], found["ETag"].strip('"'))
            for folder in answer.get("CommonPrefixes", ()):
                yield Stat(f"s3://{bucket}/{folder['Prefix']}", 0, "")
            if not answer.get("IsTruncated"):
                return
            request["ContinuationToken"] = answer["NextContinuationToken"]

    def get(self, url: str) -> bytes:
        return bytes(sync(self._fs.loop, self._download, _address(url)))

    def get_range(self, stat: Stat, start: int, end: int) -> bytes:
        request = _address(stat.url) | {"Range": range_header(start, end), "IfMatch": f'"{stat.version}"'}
        return bytes(sync(self._fs.loop, self._download, request))

    def put(self, url: str, data: bytes) -> None:
        self._fs.call_s3("put_object", Body=data, **_address(url))

    def put_file(self, url: str, path: str) -> None:
        def send(start: int, end: int, **part: Any) -> Any:
            with open(path, "rb") as file:
                file.seek(start)
                return self._fs.call_s3("upload_part", Body=file.read(end - start), **part)

        self._in_parts(url, os.path.getsize(path), _PART_BYTES, send)

    def copy(self, source: str, target: str) -> None:
        def send(start: int, end: int, **part: Any) -> Any:
            wanted = {"CopySource": _address(source), "CopySourceRange": range_header(start, end)}
            return self._fs.call_s3("upload_part_copy", **wanted, **part)["CopyPartResult"]

        if (size := self.head(source).size) <= _COPIED_PART_BYTES:
            self._fs.call_s3("copy_object", CopySource=_address(source), **_address(target))
            return
        for upload, url in self._uploads(target).items():
            if url == target:  # Left by a commit that was killed.
                self._abort(url, upload)
        self._in_parts(target, size, _COPIED_PART_BYTES, send)

    def delete(self, url: str, version: str | None) -> None:
        self._fs.call_s3("delete_object", **_address(url), **({"IfMatch": f'"{version}"'} if version else {}))

    def clear(self, prefix: str) -> None:
        """The parts of an unfinished upload are in no listing of objects, and are billed for ever."""
        for upload, url in self._uploads(prefix).items():
            self._abort(url, upload)

    def _in_parts(self, url: str, size: int, least: int, send: Callable[..., Any]) -> None:
        step = max(least, size // _MOST_PARTS + 1)
        upload = self._fs.call_s3("create_multipart_upload", **_address(url))["UploadId"]
        self._unfinished[upload] = url
        request = _address(url) | {"UploadId": upload}

        def part(start: int) -> dict[str, Any]:
            number = {"PartNumber": start // step + 1}
            return {"ETag": send(start, min(start + step, size), **request, **number)["ETag"], **number}

        try:
            with ThreadPoolExecutor(_PARALLEL_PARTS) as threads:
                parts = [*threads.map(part, range(0, size, step))]
            self._fs.call_s3("complete_multipart_upload", MultipartUpload={"Parts": parts}, **request)
        except BaseException:
            self._abort(url, upload)
            raise
        finally:
            del self._unfinished[upload]

    def _uploads(self, prefix: str) -> dict[str, str]:
        """This process's own and, where its role may list them, those of others."""
        uploads = {upload: url for upload, url in self._unfinished.copy().items() if url.startswith(prefix)}
        bucket, key = bucket_and_key(prefix)
        request = {"Bucket": bucket, "Prefix": key}
        with suppress(OSError):
            while True:
                answer = self._fs.call_s3("list_multipart_uploads", **request)
                for found in answer.get("Uploads", ()):
                    uploads[found["UploadId"]] = f"s3://{bucket}/{found['Key']}"
                if not answer.get("IsTruncated"):
                    break
                request.update(KeyMarker=answer["NextKeyMarker"], UploadIdMarker=answer["NextUploadIdMarker"])
        return uploads

    def _abort(self, url: str, upload: str) -> None:
        with suppress(Exception):  # Why the upload stopped matters more.
            self._fs.call_s3("abort_multipart_upload", UploadId=upload, **_address(url))

    async def _download(self, request: dict[str, str], attempt: int = 1) -> Any:
        """s3fs retries a request, but not a body that breaks off."""
        body = (await self._fs._call_s3("get_object", **request))["Body"]
        try:
            return await body.read()
        except Exception:
            if attempt == _BODY_ATTEMPTS:
                raise
        finally:
            body.close()
        await asyncio.sleep(0.1 * 2**attempt)
        return await self._download(request, attempt + 1)


def _address(url: str) -> dict[str, str]:
    bucket, key = bucket_and_key(url)
    return {"Bucket": bucket, "Key": key}
