"""What the Flex Template's launcher runs.

It is given the template's parameters and the launcher's own Beam options, all as --NAME=VALUE. It must
write the job to the launcher's --template_location and exit; Dataflow then starts the job.
"""

import sys
from collections.abc import Sequence

import apache_beam as beam

from shardwright.base.options import Option
from shardwright.errors import ShardwrightError, UsageError
from shardwright.launch.console import print_error, print_json
from shardwright.pipelines.job import Job, overridden, read_job_file
from shardwright.pipelines.runners import remote_runner
from shardwright.pipelines.schedule import Schedule

INPUT_SEPARATOR = ";"  # gcloud splits --parameters at commas.
_SET_BY_THE_LAUNCHER = ("runner", "wait", "beam", "dry_run", "scratch")
_RENAMED = {"labels": "rtp_labels"}  # The launcher passes Dataflow's own --labels.


def template_options() -> dict[str, Option]:
    """By the name of the parameter."""
    kept = (option for option in Job.declared() if option.name not in _SET_BY_THE_LAUNCHER)
    return {_RENAMED.get(option.name, option.name): option for option in kept}


def job_of(arguments: Sequence[str]) -> Job:
    ours = {name: option.name for name, option in template_options().items()}
    ours |= {"job": "job", "runner": "runner"}
    parameters: dict[str, object] = {}
    launchers, empty = [], set()
    for argument in arguments:
        name, _, value = argument.removeprefix("--").partition("=")
        if name not in ours:
            launchers.append(argument)
        elif value:  # The console sends the fields that were left empty too.
            parameters[ours[name]] = value.split(INPUT_SEPARATOR) if name == "inputs" else value
        else:
            empty.add(name)
    written = read_job_file(str(parameters.pop("job"))) if "job" in parameters else {}
    # An unset variable looks like an empty field, and must not run the job file's day in place of its own.
    parameters |= dict.fromkeys(empty & {"date", "span"} & written.keys(), "")
    fixed = {"runner": "DataflowRunner", "wait": False, "beam": launchers}
    return Job.of(overridden(written, parameters | fixed))


def main(arguments: Sequence[str]) -> int:
    try:
        job = job_of(arguments)
        schedule = Schedule(job)
        if job.is_backfill:
            raise UsageError("A template starts one job. Start it once for each day or span of the range.")
        summary = schedule.run_one()
        # The launch fails unless there is a job, so it gets an empty one.
        if summary.status in ("up to date", "written"):
            remote_runner(job).run(lambda pipeline: pipeline | "Up to date" >> beam.Impulse())
    except ShardwrightError as error:
        print_error(str(error))
        return error.exit_status
    print_json(summary.to_dict())
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
