"""Azure Blob Storage, through adlfs."""

import secrets
from contextlib import suppress
from typing import Any

from fsspec.asyn import sync

from shardwright.storage.remote.store import Refusal, Service

_BLOCK_BYTES = 32 << 20


class Azure(Service):
    def put(self, url: str, data: bytes) -> None:
        system, path = self._open(url)
        system.pipe_file(path, data)

    def put_file(self, url: str, path: str) -> None:
        system, target = self._open(url)
        system.put_file(path, target)

    def copy(self, source: str, target: str) -> None:
        """Through this machine, since Azure's own copy may still be going on when its request returns.

        It is sent as blocks, and then their list. A late list finds its blocks gone, or another version
        than the one that the target had while the source was still there.
        """
        try:
            version = self.head(target).version
        except (FileNotFoundError, Refusal):
            version = None
        found, blocks = self.head(source), []
        for start in range(0, found.size, _BLOCK_BYTES):
            data = self.get_range(found, start, min(start + _BLOCK_BYTES, found.size))
            blocks.append(self._send_block(target, data))
        if not (blocks or version):  # Neither would stop an empty list, so it is given a version to replace.
            self._send_list(target, [self._send_block(target, b"\0")], None)
            version = self.head(target).version
        self._send_list(target, blocks, version)

    def delete(self, url: str, version: str | None) -> None:
        self._call(url, "delete_blob", **({"if_match": f'"{version}"'} if version else {}))

    def clear(self, prefix: str) -> None:
        """Removes the folders of an account that has real ones, once no file is left in them."""
        system, path = self._open(prefix)
        with suppress(FileNotFoundError):
            entries = system.find(path, withdirs=True, detail=True)
            if all(entry["type"] == "directory" for entry in entries.values()):
                for folder in sorted(entries, reverse=True):
                    system.rm_file(folder)

    def _send_block(self, url: str, data: bytes) -> str:
        """Each attempt has a name of its own, so no list names a block that may still land."""

        def attempt() -> str:
            name = secrets.token_hex(24)  # A blob's names need one length, and this is the SDK's.
            self._call(url, "stage_block", name, data, retry_total=0)
            return name

        return self._retrying(attempt, wait=4)

    def _send_list(self, url: str, blocks: list[str], version: str | None) -> None:
        condition = {"if_match": f'"{version}"'} if version else {"if_none_match": "*"}
        try:
            self._call(url, "commit_block_list", blocks, metadata={"is_directory": "false"}, **condition)
        except Exception as error:
            # A retry fails its condition where the first attempt took effect and its answer was lost.
            is_unmet = self.explain(error).status in (409, 412)
            if not is_unmet or [block.id for block in self._call(url, "get_block_list")[0]] != blocks:
                raise

    def _call(self, url: str, method: str, *arguments: Any, **settings: Any) -> Any:
        """A request to one blob that adlfs does not offer."""
        system, path = self._open(url)
        blob = system.service_client.get_blob_client(*system.split_path(path)[:2])
        return sync(system.loop, getattr(blob, method), *arguments, **settings)
