from shardwright.errors import Notices
from shardwright.plan.pins import PinnedSchema
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.schema.model import Feature
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.sources.survey import combine_surveys, plan_file, read_chunk, survey_chunk
from tests.support.text_files import input_file


def test_a_pin_keeps_decimal_commas_among_whole_numbers(tmp_path):
    (path := tmp_path / "day.tsv").write_text("id\tkg\n1\t7\n2\t2,5\n")
    reading, notices = Reading(ReadOptions()), Notices()
    planned = plan_file(input_file(path), reading)
    (chunk,), findings = combine_surveys([(each, survey_chunk(each, reading)) for each in planned], reading)
    today = resolve_schema(None, findings.profile, notices)
    assert today.features[1].type == "string"
    features = {"id": Feature("id", "int64"), "kg": Feature("kg", "float32")}
    pin = PinnedSchema("pin", 1, False, lambda _: False, features)
    held = pin.hold(today, findings.profile, None, notices)
    (rows,) = read_chunk(chunk, Reading(reading.options, held), notices)
    assert (rows.columns["kg"].to_pylist(), notices.lines()) == ([7, 2.5], [])
