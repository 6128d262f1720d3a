"""What every run that publishes a dataset goes through: is it needed, may it write, and what came of it."""

import dataclasses
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from shardwright import storage
from shardwright.commit import destination
from shardwright.commit.destination import FolderState
from shardwright.commit.publish import clear_leftovers, finish_waiting_commit, remove_staging
from shardwright.commit.target import CheckpointFolder, Target
from shardwright.dataset.manifest import Manifest
from shardwright.errors import (
    DataError,
    DatasetError,
    Notices,
    ShardwrightError,
    StorageError,
    UsageError,
    counted,
    log_notice,
)
from shardwright.pipelines.job import Job, Status, Summary
from shardwright.pipelines.runners import remote_runner
from shardwright.pipelines.runners.local import LocalRunner
from shardwright.plan.input_spec import FileList
from shardwright.runtime.runtime import OnProgress, SupervisedProgress
from shardwright.schema.files import load_schema
from shardwright.sources.listing.files import describe_inputs
from shardwright.steps.fitted import reuse
from shardwright.storage.dated import Pattern
from shardwright.storage.lock import disown, new_owner
from shardwright.table.files import InputFile
from shardwright.writing.tally import check_bounds, check_unknown

T = TypeVar("T", bound=Target)

_ONLY_FINISHED = "Nothing was converted again: an earlier run of this job had staged the whole dataset."
_UNLISTED = "The dataset was built anew, since the run that made it did not list the files that it read."


class Day(NamedTuple):
    """A run's place among the days of a dated output."""

    output: Pattern
    span: int


class Run(ABC, Generic[T]):
    """One run of a job whose locations hold no placeholders. A subclass says what it reads and builds."""

    target: T
    reads_database = False
    may_read = False  # Whether its map or its fetching may read other files than the inputs.
    known_reads: frozenset[bytes] = frozenset()  # Some of those.

    def __init__(self, job: Job, on_progress: OnProgress | None = None, day: Day | None = None) -> None:
        if not job.output:
            raise UsageError("No output was given. Name a folder with --output.")
        self.job, self.folder, self.day = job, storage.normalize(job.output), day
        self.runner = LocalRunner(job, on_progress) if job.is_local else remote_runner(job)
        self.notices, self.runtime = Notices(), self.runner.runtime
        self.files = FileList(())
        self.other_files: Sequence[InputFile] = ()  # Of the tables that steps name.

    @abstractmethod
    def prepare(self, owner: str) -> list[str]:
        """Sets the `target` from the job alone. Gives the locations that workers read."""

    @abstractmethod
    def list_inputs(self) -> None:
        """Sets the `files` and the `other_files`."""

    @abstractmethod
    def build(self, pipeline: Any) -> None: ...

    def before_building(self, state: FolderState) -> None:
        """May refuse the job, once it is known to have work to do."""

    def identity(self) -> str | None:
        """All that decides the dataset, where a later run may take up the work of this one."""
        return None

    def plan(self) -> dict[str, Any]:
        """What a dry run shows."""
        return {}

    def run(self) -> Summary:
        started, owner = time.monotonic(), new_owner(of_this_process=self.job.is_local)
        try:
            summary = self._check_and_run(owner)
        finally:
            disown(owner)
        seconds = round(time.monotonic() - started, 3)
        return dataclasses.replace(summary, seconds=seconds, notices=self.notices.lines() + summary.notices)

    def _check_and_run(self, owner: str) -> Summary:
        finished = self._prepares_from_output() and self._finish_commit()
        self.runner.check([*self.prepare(owner), self.folder])
        if self.job.dry_run and (self.reads_database or not self.job.is_local):
            what = "from a database" if self.job.is_local else "for a remote runner"
            self.notices.add(f"A dry run {what} makes no connection, so no file was looked at.")
            return self._dry_run()
        finished = finished or self._finish_commit()
        self.list_inputs()
        state = self.target.read_folder()
        identity = self.identity() if self.runtime.is_local else None
        self._checkpoints = CheckpointFolder(self.target, self.job.scratch, identity)
        with closing(self._checkpoints):
            if not self.job.dry_run:
                clear_leftovers(self.target, spared=self._checkpoints.look(self.job.force))
            if (summary := self._keep(state, finished)) and self._checkpoints.is_held:
                self._tidy()
            summary = summary or self._make(state)
        size = {"input_files": self.files.count, "input_bytes": self.files.bytes}
        return dataclasses.replace(summary, details=size | summary.details)

    def _prepares_from_output(self) -> bool:
        """Whether the job takes its fit or schema from its output, so that a commit there must end first.

        Any other job is checked before that, so that a wrong one is refused before a connection is made.
        """
        job, given = self.job, (self.job.fitted, self.job.schema)
        if (job.date or job.span) and not self.day and (job.fitted or any(map(reuse.grows, job.steps))):
            return True
        urls = (storage.normalize(each) for each in given if isinstance(each, str | os.PathLike))
        folders = (f"{storage.resolved(url)}/" for url in urls)
        return any(each.startswith(f"{storage.resolved(self.folder)}/") for each in folders)

    def _finish_commit(self) -> bool:
        """Any job's commit is finished, even if the input has gone: until then the folder has no dataset."""
        return not self.job.dry_run and finish_waiting_commit(self.folder)

    def _differences(self, state: FolderState) -> list[str]:
        input_list = describe_inputs([*self.files.all, *self.other_files])
        return destination.differences(state, self.target.recipe, input_list)

    def _keep(self, state: FolderState, finished_commit: bool) -> Summary | None:
        """None where the dataset has to be made."""
        if not ((manifest := state.manifest) and state.has_dataset()):
            return None
        reasons = self._differences(state) or reuse.differences_from_pin(self.job.steps, self.folder)
        reasons = reasons or destination.changed_reads(state, self.known_reads)
        if reasons and not self.job.overwrite:
            raise destination.refuse_to_overwrite(self.folder, reasons)
        if reasons or self.job.force:
            return None
        is_unlisted = self.may_read and not destination.lists_reads(manifest)
        doubts = destination.doubts_about(self.target.recipe) or [_UNLISTED] * is_unlisted
        if doubts and not finished_commit:
            self.notices.merge(Notices(set(doubts)))
            return None
        check_bounds(self.job, load_schema(manifest.schema), manifest.rows, manifest.missing)
        check_unknown(self.job, manifest)
        if finished_commit:
            return self._summary(manifest, "written", notices=[*manifest.notices, _ONLY_FINISHED])
        return self._summary(manifest, "up to date")

    def _make(self, state: FolderState) -> Summary:
        if not isinstance(self.runner, LocalRunner):
            input_bytes = self.files.bytes + sum(file.size for file in self.other_files)
            self.runner.expect(self.target.staging, input_bytes)
        self.before_building(state)
        self.target = dataclasses.replace(self.target, replaces=state.digest)
        if self.job.dry_run:
            if state.waiting_commit():
                self.notices.add("A run would first finish the commit that an earlier run left.")
            return self._dry_run()
        details = self._submit()
        if self.runner.may_be_running:
            return Summary("submitted", self.folder, details=details)
        self._tidy()
        if reused := self.runtime.reused():
            work = ", ".join(counted(count, noun) for noun, count in reused.items())
            self.notices.add(f"Resumed an earlier run of this job, and reused its work: {work}.")
        return self._outcome(details)

    def _tidy(self) -> None:
        self._checkpoints.clear()
        remove_staging(self.target)  # A last sign of life may have come after the commit.
        with suppress(StorageError):
            clear_leftovers(self.target)

    def _dry_run(self) -> Summary:
        details = {**self.plan(), **self.runner.run(self.build)}
        if self.target.replaces:
            details["replaces"] = "the dataset that is there"
        return Summary("planned", self.folder, details=details)

    def _submit(self) -> dict[str, str]:
        existed = self.target.store.is_folder(self.folder)
        try:
            with self.target.in_use():
                if self.runtime.is_local and self._checkpoints.take():
                    self.runtime.resumable = self._checkpoints.path, self._checkpoints.key
                return self.runner.run(self.build)
        except BaseException as error:
            if not self.runner.may_be_running:
                self._clear_after(error)
                if not existed:
                    self.target.store.remove_if_empty(self.folder)
            if isinstance(error, FileNotFoundError):
                self.target.read_folder().refuse_rival(self.target.replaces)
                missing = error.filename or error
                raise StorageError(f"{missing} went missing during the run. Run again.") from error
            raise

    def _clear_after(self, error: BaseException) -> None:
        # A job that is refused would be refused again, so nobody will resume it.
        if isinstance(error, DataError | UsageError | DatasetError) or not self._checkpoints.has_work:
            self._checkpoints.clear()
            remove_staging(self.target, self._checkpoints.stagings)
        else:
            with suppress(StorageError):  # A rerun can use whole files, but no upload that broke off.
                self.target.store.abort_uploads(self.target.staging)
        with suppress(ShardwrightError):
            journal = self.target.read_folder().waiting_commit()
            if journal and journal.needs(self.target.staging_name):
                log_notice(
                    f"The commit in {self.folder} was cut short, and its files are kept. "
                    "Run the job again to finish it, with nothing converted again."
                )

    def _outcome(self, details: dict[str, str]) -> Summary:
        """Judged by what the folder holds, not by what the runner says."""
        state, progress = self.target.read_folder(), self.runtime.progress
        if (manifest := state.manifest) is None or self._differences(state):
            raise DatasetError(
                f"The job ended, but {self.folder} does not hold its dataset. Either another run is "
                "replacing it, or the workers do not share that storage."
            )
        if isinstance(progress, SupervisedProgress) and not progress.published:
            notice = "Another run published the same dataset first."
            return self._summary(manifest, "up to date", notices=[notice])
        return self._summary(manifest, "written", notices=manifest.notices, details=details)

    def _summary(self, manifest: Manifest, status: Status, **more: Any) -> Summary:
        splits = {
            s.name: {"records": s.records, "shards": len(s.shards), "bytes": s.bytes} for s in manifest.splits
        }
        rows, steps = msgspec.structs.asdict(manifest.rows), msgspec.to_builtins(manifest.steps)
        return Summary(status, self.folder, rows=rows, splits=splits, steps=steps, **more)
