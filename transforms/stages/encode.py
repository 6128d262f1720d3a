"""The last pass: rows become sorted blocks of records."""

from collections.abc import Iterator
from typing import Any

from shardwright.plan.scan import Scan
from shardwright.shuffle.blocks import InShuffle
from shardwright.shuffle.sorter import Sorter
from shardwright.table.rows import Rows
from shardwright.transforms.stages.scanning import ScanFn, runs_users_code
from shardwright.writing.encoder import BlockEncoder, SplitBlock


class EncodeFn(ScanFn):
    _encoder: BlockEncoder | None = None
    _sorter: Sorter | None = None  # Its buffer serves all the checkpoints of a bundle.

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[SplitBlock]:
        assert self.output is not None
        if self._encoder is None:
            # A user's code may fill the buffers that it has handed over again.
            joins = not any(map(runs_users_code, scan.stages))
            self._sorter = self._sorter or Sorter()
            carrier = self.spill() or InShuffle()
            self._encoder = BlockEncoder(
                self.output.options, scan.schema, carrier, self.log.account, self._sorter, joins
            )
        for rows in batches:
            yield from self._encoder.add(rows)

    def start_bundle(self) -> None:
        super().start_bundle()
        self._encoder = None

    def finish_bundle(self) -> Iterator[Any]:
        yield from super().finish_bundle()
        self._sorter = None

    def finish(self) -> Iterator[SplitBlock]:
        encoder, self._encoder = self._encoder, None
        return encoder.flush() if encoder else iter(())
