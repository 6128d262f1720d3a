"""Writes the files that follow from the declarations, docstrings and examples. Usage: make docs"""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from docs.python_reference import GENERATED, python_reference
from shardwright.base.options import Option
from shardwright.launch.cli import cli
from shardwright.launch.commands.jobs import in_groups
from shardwright.launch.deploy.flex_main import INPUT_SEPARATOR, template_options
from shardwright.pipelines.job import Job
from shardwright.schema.checks import CHOICES
from shardwright.schema.files import PART_NAMES, SETTINGS
from shardwright.schema.model import AUTO, TYPES
from shardwright.sources.options import TableOptions
from shardwright.steps.nodes import REQUIRED
from shardwright.steps.registry import STEPS, step_class
from shardwright.table import VARIABLE
from shardwright.writing.options import WriteOptions

ROOT = Path(__file__).parents[1]

_PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "Sequence[Any]",
    "object": "Mapping[str, Any]",
}
_OBJECTS_BY_METAVAR = {
    "FILE": "os.PathLike[str]",
    "DIR": "os.PathLike[str]",
    "MODULE:FUNCTION": "Callable[[Any], Any]",
    "YYYY-MM-DD": "datetime.date",
}

_TEXT, _NAME, _FLAG = {"type": "string"}, {"type": ["string", "integer"]}, {"type": "boolean"}
_NAMES = {"type": "array", "items": _NAME}
_SHAPE = {"type": ["array", "integer"], "items": {"type": "integer", "minimum": VARIABLE}}
_PIXELS, _DRAWN_ON = ({"enum": list(CHOICES[setting])} for setting in ("pixels", "drawn_on"))
_BOX_FORMATS = ", ".join(CHOICES["format"])
# For editors, the JSON Schema and the help of each setting of a feature.
_FEATURE_SETTINGS: dict[str, tuple[dict[str, Any], str]] = {
    "type": ({"enum": [*TYPES, AUTO]}, "The type of its values. Without one, it is inferred."),
    "shape": (_SHAPE, "[-1] for a list, [3] for a list of three, [-1, -1] for a list of lists."),
    "column": (_NAME, "The column to read, if it has another name than the feature."),
    "default": ({}, "The value of a row that has none."),
    "required": (_FLAG, "Whether a row with no value is a bad row."),
    "separator": (_TEXT, "What stands between the values in a cell, such as | in a|b|c."),
    "weight_separator": (_TEXT, "What stands before each weight, such as : in a:0.5|b:2."),
    "format": (_TEXT, f"Of dates and times, as for strptime. Of boxes, one of {_BOX_FORMATS}."),
    "names": (_NAMES, "The classes of a label, in order."),
    "item_default": ({}, "The value that replaces a null inside a list."),
    "drop_null_items": (_FLAG, "Whether nulls inside a list are left out."),
    "parallel_to": (_TEXT, "A feature whose list must have the same length in each row."),
    "source_id": (_NAME, "The column that identifies an image, in place of a hash of its bytes."),
    "columns": (_NAMES, "The four columns of boxes, by `format`."),
    "pixels": (_PIXELS, "What becomes of boxes that are in pixels."),
    "drawn_on": (_DRAWN_ON, "Whether boxes were drawn after Exif rotation, or before it."),
    "pad_value": ({"type": "integer"}, "What readers fill its padding and its gaps with."),
}

_INTRODUCTION = """\
# Commands and options

<!-- Written by `make docs`. Edit the declarations, not this page. -->

Results go to stdout, and `--json` shapes them for programs. Progress, notices and errors go to stderr.

| Exit status | Meaning |
| --- | --- |
| 0 | Done, or already up to date |
| 1 | Bad data or a failed run |
| 2 | Bad usage |
| 75 | A dated input, or a marker, is not there yet |
| 130, 143 | Stopped by SIGINT or SIGTERM |

## Job options

Each is a flag of `convert` and `run`, a key of a job file, and an argument of
`shardwright.pipelines.convert`. Keys and arguments are spelled with `_`, as in `split_key`. For editors,
[job.schema.json](job.schema.json) describes job files and [schema.schema.json](schema.schema.json)
describes schema files."""


def generated() -> dict[Path, str]:
    return {
        ROOT / "docs/reference.md": "\n".join(_reference()) + "\n",
        ROOT / "docs/reference-steps.md": "\n".join(_steps()) + "\n",
        ROOT / "docs/reference-python.md": python_reference(),
        **{page: _with_examples(page.read_text()) for page in (ROOT / "docs/recipes").glob("*.md")},
        ROOT / "docs/job.schema.json": json.dumps(_job_json_schema(), indent=2) + "\n",
        ROOT / "docs/schema.schema.json": json.dumps(schema_json_schema(), indent=2) + "\n",
        ROOT / "core/base/arguments.pyi": "\n".join(_typed_arguments()) + "\n",
        ROOT / "launch/deploy/flex-metadata.json": _flex_metadata(),
    }


def _reference() -> Iterator[str]:
    yield _INTRODUCTION
    for title, options in in_groups(Job.declared()).items():
        yield f"\n### {title}\n\n| Option | Type | Default | Meaning |\n| --- | --- | --- | --- |"
        yield from map(_option_row, options)
    job_options = {option.name for option in Job.declared()}
    for name, command in cli.commands.items():
        context = click.Context(command, info_name=f"shardwright {name}")
        text, _, examples = inspect.cleandoc(command.help).partition("\b")
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        yield f"\n## {name}\n\n{text.strip()}\n"
        yield "\n".join(
            ["```sh", usage, *(line.strip() for line in examples.strip().splitlines()[1:]), "```\n"]
        )
        flags = [param for param in command.params if isinstance(param, click.Option)]
        shared = [flag for flag in flags if flag.name in job_options and name in ("convert", "run", "schema")]
        if shared:
            listed = ", ".join(f"`{flag.opts[0]}`" for flag in shared)
            yield (
                f"It takes these job options: {listed}.\n"
                if name == "schema"
                else "It takes every job option.\n"
            )
        yield "| Flag | Meaning |\n| --- | --- |"
        for flag in (flag for flag in flags if flag not in shared):
            spelled, meaning = flag.get_help_record(context)
            yield _row(f"`{spelled}`", meaning)


def _steps() -> Iterator[str]:
    yield f"# Step reference\n\n{GENERATED}\n"
    yield (
        "Each is a key under `steps` in a job file, a `--step`, and a class in `shardwright.steps`.\n"
        "A step's first setting may stand alone, as in `select: [a, b]`. [Steps](steps.md) is the guide."
    )
    for name in STEPS:
        step = step_class(name)
        yield f"\n## {name}\n\n{inspect.getdoc(step)}\n"
        yield "| Setting | Type | Default | Meaning |\n| --- | --- | --- | --- |"
        for each in step.declared():
            default = "" if each.default in (None, ()) else f"`{json.dumps(each.default, default=str)}`"
            yield _row(
                f"`{each.name}`",
                each.kind.name,
                "required" if each.default is REQUIRED else default,
                each.help,
            )


def _with_examples(page: str) -> str:
    """A block under `<!-- not run: a test runs examples/NAME -->` is a copy of that file."""

    def filled(block: re.Match[str]) -> str:
        return f"{block[1]}{(ROOT / block[2]).read_text()}```\n"

    return re.sub(r"(?s)(<!-- not run: a test runs (examples/\S+) -->\n```\w+\n).*?```\n", filled, page)


def _option_row(option: Option) -> str:
    spelled = f"{option.flag} {option.metavar}".strip()
    if option.name == "output":
        spelled = f"-o, {spelled}"
    if option.default is True:
        spelled = f"--no-{option.flag[2:]}"
    if option.name in ("inputs", "beam"):
        spelled = option.name
    default = "" if option.default in (None, (), "") else f"`{option.name}: {json.dumps(option.default)}`"
    return _row(f"`{spelled}`", option.kind.name, default, option.help)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _typed_arguments() -> Iterator[str]:
    yield "# Written by `make docs`. Edit the declarations, not this file.\n# fmt: off\n# ruff: noqa: E501"
    yield "import datetime\nimport os\nfrom collections.abc import Callable, Mapping, Sequence"
    yield "from typing import Any, Literal, TypedDict"
    said = {"inputs", "output"}
    for heading, options in {
        "TableArguments(TypedDict": TableOptions,
        "WriteArguments(TypedDict": WriteOptions,
        "JobArguments(TableArguments, WriteArguments": Job,
    }.items():
        yield f"\nclass {heading}, total=False):"
        for option in options.declared():
            if option.name not in said:
                said.add(option.name)
                yield f"    {option.name}: {' | '.join(_python_types(option))} | None"


def _python_types(option: Option) -> Iterator[str]:
    """What a job file may give, and the objects that only Python can."""
    described = option.kind.json_schema
    if "enum" in described:
        yield f"Literal{json.dumps(described['enum'])}"
        return
    names = described["type"]
    yield from (_PYTHON_TYPES[name] for name in ([names] if isinstance(names, str) else names))
    if option.metavar in _OBJECTS_BY_METAVAR:
        yield _OBJECTS_BY_METAVAR[option.metavar]


def _job_json_schema() -> dict[str, object]:
    properties = {
        spelling: {**option.kind.json_schema, "description": option.help}
        for option in Job.declared()
        for spelling in (option.name, option.name.replace("_", "-"))
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Shardwright job",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
    }


def schema_json_schema() -> dict[str, Any]:
    """A JSON Schema of schema files. It refers to itself by anchors, so it can be put inside another."""

    def only(**properties: Any) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "additionalProperties": False}

    assert _FEATURE_SETTINGS.keys() == SETTINGS.keys(), "describe each setting that the loader takes"
    settings = {name: form | {"description": help} for name, (form, help) in _FEATURE_SETTINGS.items()}
    parts = {part: {"anyOf": [_TEXT, {"$ref": "#feature"}]} for part in PART_NAMES}
    full, group = only(**settings, **parts), only(features={"$ref": "#features"})
    entry = {"$anchor": "feature", "anyOf": [_FEATURE_SETTINGS["type"][0], {"type": "null"}, full, group]}
    features = {"$anchor": "features", "description": "Each feature's name, with its type or its settings."}
    return only(
        features=features | {"type": ["object", "array"], "items": _TEXT, "additionalProperties": entry},
        infer_others=_FLAG | {"description": "Whether the other columns are inferred too."},
        drop={"type": "array", "items": _TEXT, "description": "Columns to leave out."},
    )


def _flex_metadata() -> str:
    job_file = {
        "name": "job",
        "label": "Job file",
        "helpText": "The URL of a job file. The other parameters override it.",
        "isOptional": True,
    }
    metadata = {
        "name": "Shardwright",
        "description": "Turns CSV, Parquet and RTP tables into sharded TFRecords with split metadata.",
        "parameters": [job_file, *(_flex_parameter(*named) for named in template_options().items())],
    }
    return json.dumps(metadata, indent=2) + "\n"


def _flex_parameter(name: str, option: Option) -> dict[str, object]:
    more = f" Put {INPUT_SEPARATOR} between them." if option.name == "inputs" else ""
    schema = option.kind.json_schema
    choices = ["true", "false"] if schema.get("type") == "boolean" else schema.get("enum")
    return {
        "name": name,
        "label": name.replace("_", " ").capitalize(),
        "helpText": option.help + more,
        "isOptional": True,
        **({"regexes": [f"^({'|'.join(map(re.escape, choices))})$"]} if choices else {}),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
