import pytest

from shardwright.errors import DataError, InputNotReadyError, ShardwrightError
from shardwright.pipelines.runners.remote import explain_failure

TRACEBACK = """Pipeline job-1 failed in state FAILED: java.lang.RuntimeException: Error from SDK harness:
Traceback (most recent call last):
  File "worker.py", line 1, in process
{0}

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "common.py", line 2, in _reraise_augmented
{0} [while running 'Read rows']

\tat java.base/java.util.concurrent.CompletableFuture.get(CompletableFuture.java:2073)"""


@pytest.mark.parametrize("kind", [DataError, InputNotReadyError])
@pytest.mark.parametrize("message", ["a.csv, line 3: found 'x'.", "Two faults:\n  one\n  two"])
def test_our_own_error_comes_back_as_it_was_raised(kind, message):
    text = TRACEBACK.format(f"shardwright.errors.{kind.__name__}: {message}")
    for error in (RuntimeError(text), kind(f"{message} [while running 'Read rows']")):
        explained = explain_failure(error, "The job failed")
        assert (type(explained), str(explained)) == (kind, message)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TRACEBACK.format("KeyError: 'fare'"), "KeyError: 'fare', in the step 'Read rows'."),
        (
            TRACEBACK.format("ModuleNotFoundError: No module named 'mine'"),
            "the workers cannot import 'mine'.",
        ),
        ("Pipeline j failed in state FAILED: io.grpc.Status: CANCELLED: client cancelled", "a worker died"),
        (
            "Pipeline j failed in state FAILED: io.grpc.StatusRuntimeException: CANCELLED: call already "
            "cancelled. Use ServerCallStreamObserver.setOnCancelHandler() to disable this exception",
            "a worker died, perhaps for lack of memory.",
        ),
        ("java.lang.IllegalStateException: SDK harness closed connection", "a worker died, perhaps"),
        ("java.lang.IllegalStateException: Process died with exit code 137", "a worker died, perhaps"),
        (
            "java.lang.IllegalStateException: Process died with exit code 1",
            "a worker died with exit status 1",
        ),
        (
            TRACEBACK.format("OSError: CANCELLED: client cancelled"),
            "OSError: CANCELLED: client cancelled, in",
        ),
        (
            "Outer\n\tat a.B\nCaused by: a.NoSlots: none left\n\tat a.C",
            "a.NoSlots: none left. Run with --verbose",
        ),
        (
            "a.Aborted: Lost task 1.3: java.lang.OutOfMemoryError: Java heap space",
            "a JVM of the runner ran out",
        ),
        ("ExecutorLostFailure (executor 1 exited) Reason: Command exited with code 3", "a JVM of the runner"),
        ("Dataflow pipeline failed. State: FAILED, Error:\nQuota exceeded.", "Quota exceeded. Run"),
        ("", "RuntimeError."),
    ],
)
def test_any_other_failure_becomes_one_line(text, expected):
    explained = explain_failure(RuntimeError(text), "The job failed")
    assert type(explained) is ShardwrightError
    assert str(explained).startswith(f"The job failed: {expected}") and "\n" not in str(explained)
