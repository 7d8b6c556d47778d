"""The workers import this module, so it does not import torch."""

import itertools
import os
import time
from functools import partial

import pytest

import workers


@pytest.fixture(autouse=True)
def restored_environment(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


def record_interval():
    start = time.monotonic()
    time.sleep(0.02)
    return start, time.monotonic()


def prepare_intervals():
    prepare_interval = record_interval()
    return lambda: (prepare_interval, record_interval(), os.getpid())


def raise_error(message):
    raise RuntimeError(message)


def fail_once(marker_path):
    if not marker_path.exists():
        marker_path.touch()
        raise_error("CUDA out of memory")
    return os.getpid


def test_no_work_overlaps_a_measurement():
    results = [outcome.result for outcome in workers.run_jobs([prepare_intervals] * 6, 3)]
    assert len(results) == 6 and len({pid for *_, pid in results}) == 3
    intervals = [interval for result in results for interval in result[:2]]
    for (_, measurement, _), other in itertools.product(results, intervals):
        assert other == measurement or other[1] <= measurement[0] or measurement[1] <= other[0]


@pytest.mark.parametrize("phase", ["prepare", "measure"])
@pytest.mark.parametrize(
    ("failure", "message"),
    [(partial(raise_error, "CUDA error"), "CUDA error"), (partial(os._exit, 1), "exited")],
)
def test_failure_costs_only_its_job(phase, failure, message):
    failing_job = failure if phase == "prepare" else partial(partial, failure)
    jobs = [prepare_intervals, failing_job, prepare_intervals]
    first, failed, last = sorted(workers.run_jobs(jobs, 1))
    assert message in failed.error and first.result and last.result
    assert phase == "prepare" or first.result[-1] != last.result[-1]


def test_job_is_retried_after_out_of_memory(tmp_path):
    jobs = [partial(fail_once, tmp_path / "marker"), partial(raise_error, "CUDA out of memory")]
    recovered, failed = sorted(workers.run_jobs(jobs, 1))
    assert recovered.result and "out of memory" in failed.error


def test_timeouts_kill_workers():
    jobs = [partial(time.sleep, 600)]
    assert list(workers.run_jobs(jobs, 1, timeout=0.2)) == []
    assert list(workers.run_jobs(jobs, 1, job_timeout=0.2)) == [(0, None, "the job timed out")]
