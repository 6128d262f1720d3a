"""Job files: the options of `convert`, in YAML or JSON."""

from typing import Any

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.pipelines.job import Job
from shardwright.schema.files.documents import parse_document
from shardwright.schema.files.schema_file import is_inline
from shardwright.sources.listing.files import Input, locate


def read_job_file(location: str) -> dict[str, Any]:
    """Its options, checked one by one. Relative paths start from the file's own folder."""
    url = storage.normalize(location)
    try:
        written = parse_document(storage.store_for(url).read_bytes(url), url)
    except FileNotFoundError:
        raise UsageError(f"The job file {url} does not exist.") from None
    if not isinstance(written, dict):
        raise UsageError(f"{url}: expected options, such as `inputs:` and `output:`.")
    try:
        return _located(Job.parsed(written), storage.parent(url))
    except UsageError as error:
        raise UsageError(f"{url}: {error}") from None


def _located(options: dict[str, Any], folder: str) -> dict[str, Any]:
    for name, value in options.items():
        if name == "inputs":
            options[name] = [str(Input.parse(each, folder)) for each in value]
        elif name == "steps":
            options[name] = [step.located(folder) for step in value]
        elif name in ("file_root", "depends_on"):
            options[name] = [locate(each, folder) for each in value]
        elif name in ("output", "schema", "scratch", "fitted"):
            is_location = isinstance(value, str) and not is_inline(value)
            options[name] = locate(value, folder) if is_location else value
        elif name in ("map", "map_batches"):
            module, _, function = value.rpartition(":")
            beside = locate(module if module.endswith(".py") else f"{module}.py", folder)
            if storage.store_for(beside).stat(beside):
                options[name] = f"{beside}:{function}"
    return options
