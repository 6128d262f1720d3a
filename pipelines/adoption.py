"""The job that makes a dataset of TFRecord files where they lie."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.base.notices import Notices
from shardwright.base.options import with_option_docs
from shardwright.commit.publish import StagedDataset, commit
from shardwright.errors import UsageError
from shardwright.pipelines.job import ADOPT_OPTIONS, Job, Summary
from shardwright.pipelines.lifecycle import Run
from shardwright.plan.input_spec import FileList
from shardwright.runtime.progress import SURVEYING
from shardwright.schema.files import load_schema, schema_to_dict
from shardwright.sources.listing.files import parse_inputs
from shardwright.sources.listing.versions import refuse_changes
from shardwright.sources.options import Location
from shardwright.table.files import InputFile
from shardwright.writing.adoption import Adoption, KeySurvey, ScannedFile, check_adoptable, list_adoptable


@with_option_docs(ADOPT_OPTIONS)
def adopt(inputs: Location | list[Location] | Mapping[str, Any], output: Location, **options: Any) -> Summary:
    """Make a dataset of TFRecord files that exist, without changing or copying them.

    Parameters
    ----------
    {options}
    """
    if unknown := sorted(options.keys() - {option.name for option in ADOPT_OPTIONS}):
        raise UsageError(f"adopt takes no {unknown[0]}, since it rewrites nothing. See convert.")
    return AdoptionRun(Job.of({**options, "inputs": inputs, "output": output})).run()


class AdoptionRun(Run[Adoption]):
    def prepare(self, owner: str) -> list[str]:
        job = self.job
        schema = None if job.schema is None else load_schema(job.schema)
        recipe: dict[str, Any] = {"adopted": True, "name": job.name}
        if schema:
            check_adoptable(schema)
            recipe["schema"] = schema_to_dict(schema)
        declared = schema.features if schema else ()
        self.target = Adoption(self.folder, owner, name=job.name, declared=declared, recipe=recipe)
        self._inputs = parse_inputs(job.inputs)
        return [each.location for each in self._inputs]

    def list_inputs(self) -> None:
        self.files = FileList(list_adoptable(self._inputs, self.folder, self.notices))
        is_shared = any(file.url.startswith(f"{self.folder}/") for file in self.files.all)
        self.target = dataclasses.replace(self.target, shares_folder=is_shared)

    def build(self, pipeline: Any) -> None:
        import apache_beam as beam

        from shardwright.transforms.stages.plumbing import in_step
        from shardwright.transforms.stages.sharing import merging, spreading

        # Workers are sent the functions below with all that they refer to, which must not be this run.
        target, inputs, files, runtime = self.target, self._inputs, self.files, self.runtime

        def numbered(_: Any) -> Iterator[tuple[InputFile, int]]:
            runtime.progress.expect(SURVEYING, files.bytes)
            counters: dict[str | None, Iterator[int]] = defaultdict(itertools.count)
            return ((file, next(counters[file.split])) for file in files.all)

        def after_piece(size: int) -> None:
            runtime.progress.check()
            runtime.progress.advance(SURVEYING, size)

        def scan(pair: tuple[InputFile, int]) -> tuple[ScannedFile, KeySurvey]:
            return target.scan(*pair, after_piece)

        def describe(keys: KeySurvey, shards: list[ScannedFile]) -> StagedDataset:
            return target.describe(keys, files.all, shards)

        def publish(staged: StagedDataset) -> None:
            refuse_changes(files.all, list_adoptable(inputs, target.folder, Notices()))
            runtime.progress.commit(lambda: commit(target, staged))

        scanned = (
            pipeline
            | beam.Impulse()
            | "List files" >> beam.FlatMap(numbered)
            | "Spread files" >> spreading(lambda pair: pair[0].index)
            | "Scan files" >> beam.Map(in_step(runtime, scan))
        )
        shards = beam.pvalue.AsList(scanned | "Take shards" >> beam.Map(lambda found: found[0]))
        _ = (
            scanned
            | "Take keys" >> beam.Map(lambda found: found[1])
            | "Merge keys" >> merging(KeySurvey)
            | "Stage metadata" >> beam.Map(in_step(runtime, describe), shards)
            # So that a commit that is retried publishes the same attempt.
            | "Checkpoint" >> spreading(lambda _: 0)
            | "Commit" >> beam.Map(in_step(runtime, publish))
        )
