"""Keeps every test on loopback, and holds the fixtures that all suites share."""

import gc
import math
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    TF_CPP_MIN_LOG_LEVEL="3",
    CUDA_VISIBLE_DEVICES="-1",
)

gc.set_threshold(100_000, 20, 20)  # With TensorFlow and Beam loaded, each full collection is slow.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def work_stays_in_threads():
    """A test's patches would not reach a worker process, and whether one starts depends on timing."""
    from shardwright.runtime import pool

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "SECONDS_MEASURED", math.inf)
        yield


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def tfds(tf):
    import tensorflow_datasets
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets
