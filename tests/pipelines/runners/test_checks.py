import platform
import socket
from contextlib import nullcontext

import apache_beam as beam
import pytest

from shardwright.errors import ShardwrightError, UsageError
from shardwright.pipelines import convert
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import remote_runner
from tests.support.servers import free_port

CLOUD = "--project=my-project --region=us-east1 --temp_location=gs://my-bucket/tmp"
CLUSTER = "--flink_master=flink.invalid:8081"
SPARK = "--spark_master_url=spark://spark.invalid:7077"
POOL = "--environment_type=EXTERNAL --environment_config=localhost:50000"


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments):
        pytest.fail(f"a connection was attempted: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def run(runner, flags, location="gs://my-bucket/out", input_bytes=0, **options):
    job = Job.of({"runner": runner, "beam": flags.split(), "output": location, "dry_run": True} | options)
    remote, built = remote_runner(job), []
    remote.check([location])
    remote.expect(f"{location}/staging", input_bytes)
    details = remote.run(lambda pipeline: built.append(pipeline) or pipeline | beam.Impulse())
    assert remote.result is None and not remote.may_be_running
    return details, built[0].options.get_all_options()


@pytest.mark.parametrize(
    ("runner", "flags", "location", "message"),
    [
        ("FlinkRuner", "", "/data", "Did you mean 'FlinkRunner'"),
        ("DataflowRunner", "", "gs://b/o", "needs --project PROJECT, --region REGION, --temp_location gs://"),
        (
            "dataflow",
            "--project=my-project --region=r",
            "gs://b/o",
            r"needs --temp_location gs://BUCKET/FOLDER\.",
        ),
        ("DataflowRunner", f"{CLOUD} --temp_location=/tmp", "gs://b/o", "--temp_location: found '/tmp'"),
        ("DataflowRunner", f"{CLOUD} --temp_location=gs://bucket", "gs://b/o", "expected gs://BUCKET/FOLDER"),
        ("DataflowRunner", CLOUD, "/data/in.csv", "/data/in.csv is a local path"),
        (
            "DataflowRunner",
            f"{CLOUD} --project=12345",
            "gs://b/o",
            "Beam refuses these options: Invalid Project",
        ),
        ("DataflowRunner", f"{CLOUD} --num_workers=many", "gs://b/o", "--num_workers: invalid int value"),
        ("DataflowRunner", f"{CLOUD} --num_worker=2", "gs://b/o", "Did you mean 'num_workers'"),
        ("PortableRunner", "", "gs://b/o", "needs --job_endpoint"),
        ("PortableRunner", "--job_endpoint=localhost:1", "/data", "workers run in containers"),
        ("PortableRunner", f"--job_endpoint=beam.invalid:1 {POOL}", "/data", "on other machines"),
        ("FlinkRunner", f"{CLUSTER} {POOL}", "/data", "--experiments=shared_disk"),
        ("SparkRunner", f"{SPARK} {POOL}", "/data", "on other machines"),
        ("SparkRunner", SPARK, "gs://b/o", "--spark_submit_uber_jar, or an --artifacts_dir"),
        ("SparkRunner", "--experiments=stall_minutes=0", "/data", "found '0', but expected a number above 0"),
        ("FlinkRunner", CLUSTER, "gs://b/o", "--flink_submit_uber_jar, or an --artifacts_dir"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(offline, runner, flags, location, message):
    with pytest.raises(UsageError, match=message):
        run(runner, flags, location)


@pytest.mark.parametrize(
    ("runner", "flags"),
    [
        ("FlinkRunner", ""),
        ("SparkRunner", ""),
        ("PortableRunner", "--job_endpoint=localhost:1 --environment_type=LOOPBACK"),
    ],
)
def test_a_job_that_lives_in_the_command_must_be_waited_for(offline, runner, flags):
    with pytest.raises(UsageError, match="--no-wait would end the job"):
        run(runner, flags, wait=False)


def test_missing_tools_and_credentials_are_named(offline, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none.json"))
    with pytest.raises(UsageError, match="no Google credentials"):
        run("DataflowRunner", CLOUD, dry_run=False)
    with pytest.raises(UsageError, match="Install Java"):
        run("FlinkRunner", "--job_server_java_launcher=no-java", dry_run=False)


@pytest.mark.parametrize(
    ("runner", "flags", "location", "package"),
    [
        ("FlinkRunner", "", "/data", None),
        ("SparkRunner", "", "/data", None),
        ("SparkRunner", "--spark_master_url=local[2]", "/data", None),
        ("SparkRunner", f"{SPARK} {POOL} --artifacts_dir=/nfs", "s3://b/o", "sdist"),
        ("FlinkRunner", f"--flink_master=localhost:1 {POOL}", "/data", "native"),
        ("FlinkRunner", f"{CLUSTER} --environment_config=my/image", "s3://b/o", None),
        ("FlinkRunner", f"{CLUSTER} {POOL} --artifacts_dir=/nfs --experiments=shared_disk", "/nfs", "sdist"),
        ("DataflowRunner", f"{CLOUD} --sdk_container_image=my/image", "gs://b/o", None),
        ("DataflowRunner", CLOUD, "gs://b/o", "x86_64"),
        ("DataflowRunner", f"{CLOUD} --machine_type=t2a-standard-1", "gs://b/o", "aarch64"),
    ],
)
def test_a_dry_run_names_the_package_and_connects_to_nothing(offline, runner, flags, location, package):
    details, options = run(runner, flags, location)
    staged = [path.rpartition("/")[2] for path in options["extra_packages"] or ()]
    assert staged == list(details.values())
    wheel = platform.system() == "Linux" and package in ("native", platform.machine())
    assert [name.endswith(".whl") for name in staged] == ([] if package is None else [wheel])


def test_defaults_yield_to_the_users_own_flags(offline):
    options = run("DataflowRunner", CLOUD, "gs://my-bucket/My_Data", workers=7)[1]
    assert (options["num_workers"], options["max_num_workers"], options["save_main_session"]) == (7, 7, False)
    assert options["job_name"].startswith("shardwright-my-data-")
    options = run("DataflowRunner", f"{CLOUD} --job_name=mine --max_num_workers=9", workers=7)[1]
    assert (options["job_name"], options["max_num_workers"]) == ("mine", 9)
    assert run("FlinkRunner", "", workers=3)[1]["parallelism"] == 3


@pytest.mark.parametrize(("input_bytes", "partitions"), [(1000, 3), (640e6, 6), (1e12, 7452)])
def test_spark_gets_its_cores_from_workers_and_its_partitions_from_the_input(
    offline, input_bytes, partitions
):
    options = run("SparkRunner", "", input_bytes=input_bytes, workers=3)[1]
    assert options["spark_master_url"] == "local[3,4]"
    assert {
        f"-Dspark.default.parallelism={partitions}",
        "-Dspark.cores.max=3",
        "--add-opens=java.base/sun.security.action=ALL-UNNAMED",
    } < set(options["job_server_jvm_properties"])
    with pytest.raises(UsageError, match="both count the threads"):
        run("SparkRunner", "--spark_master_url=local[2]", workers=3)


def test_a_cluster_that_does_not_answer_is_named():
    address = f"localhost:{free_port()}"
    with pytest.raises(ShardwrightError, match=f"Flink does not answer at http://{address}"):
        run("FlinkRunner", f"--flink_master={address} {POOL}", dry_run=False)


@pytest.mark.parametrize("joins", [8, 12])
def test_a_graph_in_which_flinks_optimizer_would_hang_is_refused(offline, tmp_path, joins):
    steps = [{"join": {"table": "users.csv", "by": "user", "prefix": f"u{n}_"}} for n in range(joins)]
    flags = ["--environment_type=LOOPBACK", "--flink_version=1.20"]
    with pytest.raises(UsageError, match="too many joins") if joins > 8 else nullcontext():
        convert("in.csv", tmp_path / "out", steps=steps, runner="FlinkRunner", beam=flags, dry_run=True)
