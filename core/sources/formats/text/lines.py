"""Plain text, with a row for each line."""

from collections.abc import Iterator, Sequence

from shardwright.base.notices import Notices
from shardwright.schema.cells.profile import ALL_TEXT
from shardwright.schema.cells.table import AS_TEXT
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.text import chunks as text_chunks
from shardwright.sources.formats.text.chunks import TextLayout, TextSurvey
from shardwright.sources.formats.text.records import Grammar
from shardwright.sources.formats.text.stream import Head
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.table.cell_style import CellStyle
from shardwright.table.files import InputFile
from shardwright.table.rows import Rows


class LinesSource(Source):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        layout = TextLayout(
            form=Head(file, reading.options.encoding).form, grammar=Grammar("\n", keep_blank=True)
        )
        return text_chunks.plan_chunks(file, "text", layout, reading)

    def survey(self, chunk: Chunk, reading: Reading) -> TextSurvey:
        return text_chunks.survey_text(chunk, reading)

    def combine(self, surveys: Sequence[tuple[Chunk, TextSurvey]], reading: Reading) -> SurveyedFile:
        first, (chunks, whole) = surveys[0][0], text_chunks.join_surveys(surveys, reading)
        layout = text_chunks.settled_layout(first.file, first.layout, whole)
        profile = Profile.of_columns(first.file, {"text": ALL_TEXT})
        return SurveyedFile(text_chunks.with_layout(chunks, layout), profile)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        for rows, table, _ in text_chunks.read_cell_batches(chunk, reading, 1):
            rows.columns["text"] = table.convert([0], [AS_TEXT], CellStyle())[0].values.fill_null("")
            yield rows.reject(text_chunks.encoding_faults(rows.columns, chunk.layout))
