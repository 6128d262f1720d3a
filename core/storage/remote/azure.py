"""Azure Blob Storage, through adlfs."""

import secrets
from contextlib import suppress
from typing import Any

from fsspec.asyn import sync

from shardwright.storage.remote.generic import FsspecService

_BLOCK_BYTES = 32 << 20


class Azure(FsspecService):
    def put(self, url: str, data: bytes) -> None:
        system, path = self._open(url)
        system.pipe_file(path, data)

    def put_file(self, url: str, path: str) -> None:
        system, target = self._open(url)
        system.put_file(path, target)

    def copy(self, source: str, target: str) -> None:
        """Through this machine, since Azure's own copy may still be going on when its request returns.

        It is sent as blocks with random names. If their list lands late, they are gone, so it has no effect.
        """
        found, blocks = self.head(source), []
        for start in range(0, found.size, _BLOCK_BYTES):
            blocks.append(secrets.token_hex(24))  # A blob's names need one length, and this is the SDK's.
            data = self.get_range(found, start, min(start + _BLOCK_BYTES, found.size))
            self._call(target, "stage_block", blocks[-1], data)
        self._call(target, "commit_block_list", blocks, metadata={"is_directory": "false"})

    def delete(self, url: str, version: str | None) -> None:
        self._call(url, "delete_blob", **({"if_match": f'"{version}"'} if version else {}))

    def clear(self, prefix: str) -> None:
        """Removes the empty folders of an account that has real ones."""
        system, path = self._open(prefix)
        with suppress(FileNotFoundError):
            for folder in sorted(system.find(path, withdirs=True), reverse=True):
                system.rm_file(folder)

    def _call(self, url: str, method: str, *arguments: Any, **settings: Any) -> None:
        """A request to one blob that adlfs does not offer."""
        system, path = self._open(url)
        blob = system.service_client.get_blob_client(*system.split_path(path)[:2])
        sync(system.loop, getattr(blob, method), *arguments, **settings)
