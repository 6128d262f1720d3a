import threading

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to

from shardwright.transforms.stages.plumbing import runtime_for
from shardwright.transforms.stages.sharing import share_locally

the_last_is_taken = threading.Event()


def shared(*flags):
    pipeline = beam.Pipeline("FnApiRunner", PipelineOptions(["--direct_num_workers=2", *flags]))
    numbers = pipeline | beam.Create([5, 3, 3, 0, 4, 9, 1], reshuffle=False)
    return pipeline, share_locally(runtime_for(pipeline), numbers, "Share", lambda n: n)


def slow_at_first(number):
    if number == 9:
        the_last_is_taken.set()
    return number or the_last_is_taken.wait(60) - 1


def test_a_free_worker_takes_over_all_that_a_busy_one_has_not_begun():
    pipeline, numbers = shared()
    assert_that(numbers | beam.Map(slow_at_first), equal_to([0, 1, 3, 3, 4, 5, 9]))
    pipeline.run().wait_until_finish()


def test_each_element_comes_once_also_where_bundles_are_repeated():
    pipeline, numbers = shared("--direct_runner_bundle_repeat=2")
    assert_that(numbers, equal_to([0, 1, 3, 3, 4, 5, 9]))
    pipeline.run().wait_until_finish()
