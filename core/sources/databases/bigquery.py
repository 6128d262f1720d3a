"""BigQuery, through its Storage Read API. Each stream of one read session is a file of the job."""

import datetime
import functools
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError
from google.cloud import bigquery, bigquery_storage_v1

from shardwright.errors import StorageError, UsageError
from shardwright.sources.formats.batches import BatchSource, FileOutline, Part
from shardwright.sources.model import Chunk, Reading
from shardwright.steps.patterns import overlap
from shardwright.table.files import InputFile
from shardwright.table.nested.nesting import Nesting

_URL = re.compile(r"bigquery://([^/?]+)(?:/([^/?]+)(?:/([^/?]+))?)?(?:\?billing=([^/?&]+))?")
_NO_END = 2**62


@dataclass(frozen=True)
class Stream(BatchSource):
    """Positions count its rows. It belongs to one session for good, since another would cut other streams."""

    location: str
    name: str | None  # None for an empty table, which has no streams.
    schema: pa.Schema  # Of the columns that the job knows of.
    sent: pa.Schema  # Of those that were asked for.
    format = "database"

    def outline(self, file: InputFile) -> FileOutline:
        return FileOutline(self.schema, 0, _NO_END if self.name else 0, is_divisible=False)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        start, end = chunk.start, chunk.end
        if lost := sorted(set(self.schema.names).difference(self.sent.names, unwanted)):
            raise UsageError(f"{self.location} was not asked for {lost[0]!r}. Name it in the schema.")
        if start == end:
            return
        with _reporting(self.location):
            # The client resumes a broken stream at its offset, and waits for as long as a throttle says.
            for response in _client(os.getpid()).read_rows(self.name, offset=start):
                if response.row_count:
                    data = pa.py_buffer(response.arrow_record_batch.serialized_record_batch)
                    batch = pa.ipc.read_record_batch(data, self.sent)[: end - start]
                    yield Part(batch, len(batch), batch.nbytes, start := start + len(batch))
                if start == end:
                    return


def streams_of(location: str, query: str | None, reading: Reading) -> list[InputFile]:
    found, options = _URL.fullmatch(location), reading.options
    project, dataset, table, billing = found.groups() if found else (None,) * 4
    if not project or bool(table) == bool(query or options.table) or (options.table and not dataset):
        raise UsageError(
            f"{location}: write bigquery://PROJECT/DATASET/TABLE, or bigquery://PROJECT --query."
        )
    types, billing, now = bigquery_storage_v1.types, billing or project, datetime.datetime.now(datetime.UTC)
    wanted = types.ReadSession(data_format=types.DataFormat.ARROW)
    with _reporting(location):
        if query:  # Its result is a table that never changes.
            config = bigquery.QueryJobConfig(default_dataset=dataset and f"{project}.{dataset}")
            job = bigquery.Client(billing).query(query, config)
            job.result(max_results=0)
            result = job.destination
            project, dataset, table = result.project, result.dataset_id, result.table_id
        else:
            wanted.table_modifiers.snapshot_time = now
        wanted.table = f"projects/{project}/datasets/{dataset}/tables/{table or options.table}"

        def open_session() -> tuple[Any, pa.Schema]:
            most = 0 if options.is_unordered(location) else 1  # Only a single stream keeps a query's order.
            session = _client(os.getpid()).create_read_session(
                parent=f"projects/{billing}", read_session=wanted, max_stream_count=most
            )
            return session, pa.ipc.read_schema(pa.py_buffer(session.arrow_schema.serialized_schema))

        session, sent = open_session()
        schema = pa.schema([field for field in sent if overlap([field.name], reading.picked)] or list(sent))
        unwanted = reading.unwanted(sent.names)
        if len(used := [name for name in schema.names if name not in unwanted]) < len(sent):
            wanted.read_options.selected_fields = used or sent.names[:1]
            session, sent = open_session()
    streams = [each.name for each in session.streams] or [None]
    size = session.estimated_total_bytes_scanned // len(streams)
    return [
        InputFile(f"{location}#{n}", size, now.isoformat(), database=Stream(location, name, schema, sent))
        for n, name in enumerate(streams, 1)
    ]


@functools.cache
def _client(process: int) -> Any:
    """One for each process, since a channel does not outlast a fork."""
    return bigquery_storage_v1.BigQueryReadClient()


@contextmanager
def _reporting(location: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.GoogleAPIError, GoogleAuthError) as error:
        reason = " ".join(str(getattr(error, "message", error)).partition("\n\n")[0].split())
        if "session expired" in reason.lower():
            reason += ". A read session lasts six hours. Run again, with more workers or fewer rows."
        is_wrong = type(error) in (exceptions.NotFound, exceptions.InvalidArgument, exceptions.BadRequest)
        raise (UsageError if is_wrong else StorageError)(f"Cannot read {location}: {reason}") from None
