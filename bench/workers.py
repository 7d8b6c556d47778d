"""Runs benchmark jobs: prepared in parallel processes, and measured one at a time.

A job is a picklable callable that compiles and warms up, and returns a callable that measures.
Each round has a phase in which all workers prepare jobs, and then one in which a single worker
measures while the others are idle. So nothing disturbs a measurement, and nothing is loaded twice.
"""

import math
import multiprocessing
import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

Job = Callable[[], Callable[[], Any]]

TIMEOUT_EXIT_CODE = 124
_MAX_DISPATCH_SECONDS = 50.0  # per round
# Of the time that remains when a round starts: the last dispatch, and the end of preparation.
_DISPATCH_FRACTION, _PREPARE_FRACTION = 0.45, 0.85


class Outcome(NamedTuple):
    job_index: int
    result: Any = None
    error: str | None = None


def run_jobs(
    jobs: Sequence[Job],
    worker_count: int,
    timeout: float = math.inf,
    job_timeout: float = 600,
    compile_thread_count: int = 1,
) -> Iterator[Outcome]:
    """Yields each job's outcome as soon as it is known. Jobs are started in their order.

    Args:
        worker_count: the number of processes. With 0 the jobs run in this process.
        timeout: the seconds for all jobs. Those that are unfinished by then have no outcome.
        job_timeout: the seconds after which a worker is killed and its current job fails.
        compile_thread_count: the size of each worker's own pool for Inductor.
    """
    deadline = time.monotonic() + timeout
    if worker_count == 0:
        for index, job in enumerate(jobs):
            if time.monotonic() < deadline:
                yield _run_in_process(index, job)
        return
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(compile_thread_count)
    pool = _Pool(jobs, worker_count, deadline, job_timeout)
    try:
        while pool.pending and time.monotonic() < deadline:
            yield from pool.prepare_jobs()
            yield from pool.measure_jobs()
    finally:
        for worker in list(pool.workers):
            pool.stop_worker(worker)


def exit_with_status(job_count: int, finished_count: int, failed_count: int) -> None:
    """Exits with 1 if a job failed, or with `TIMEOUT_EXIT_CODE` if one was not reached."""
    print(f"{finished_count} of {job_count} jobs finished; {failed_count} failed")
    sys.exit(1 if failed_count else TIMEOUT_EXIT_CODE if finished_count < job_count else 0)


def _run_in_process(index: int, job: Job) -> Outcome:
    try:
        return Outcome(index, job()())
    except Exception as error:
        return Outcome(index, error=_log_error(error))


def _log_error(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"[:1000]


def _serve_requests(connection: Connection) -> None:
    """A request is (index, job) to prepare that job, or (index, None) to measure it."""
    prepared = {}
    while True:
        index, job = connection.recv()
        try:
            if job is not None:
                prepared[index] = job()
            outcome = Outcome(index, prepared.pop(index)() if job is None else None)
        except Exception as error:
            outcome = Outcome(index, error=_log_error(error))
        connection.send(outcome)


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_requests, args=(child_connection,))
        self.process.start()
        child_connection.close()
        self.job_index: int | None = None  # of the request in progress
        self.deadline = math.inf
        self.prepared: list[int] = []

    def send_request(self, index: int, job: Job | None, timeout: float) -> None:
        self.job_index, self.deadline = index, time.monotonic() + timeout
        if self.process.is_alive():  # otherwise receive_outcome reports the exit
            self.connection.send((index, job))

    def receive_outcome(self) -> Outcome:
        index, self.job_index = self.job_index, None
        assert index is not None
        try:
            if self.connection.poll():
                return self.connection.recv()
            error = "the job timed out"
        except (EOFError, OSError):
            error = "the worker process exited"
        self.process.kill()
        self.process.join()
        return Outcome(index, error=error)


class _Pool:
    def __init__(self, jobs: Sequence[Job], size: int, deadline: float, job_timeout: float) -> None:
        self.jobs, self.size, self.deadline, self.job_timeout = jobs, size, deadline, job_timeout
        self.pending = deque(range(len(jobs)))
        self.retried: set[int] = set()
        self.workers: list[_Worker] = []

    def prepare_jobs(self) -> Iterator[Outcome]:
        """Returns once every worker is idle. Yields the failures."""
        start = time.monotonic()
        remaining = self.deadline - start
        last_dispatch = start + min(_MAX_DISPATCH_SECONDS, _DISPATCH_FRACTION * remaining)
        while True:
            while self.pending and time.monotonic() <= last_dispatch:
                worker = next((w for w in self.workers if w.job_index is None), None)
                if worker is None and len(self.workers) == self.size:
                    break
                if worker is None:
                    self.workers.append(worker := _Worker())
                index = self.pending.popleft()
                worker.send_request(index, self.jobs[index], self.job_timeout)
            if not (busy := [worker for worker in self.workers if worker.job_index is not None]):
                return
            responder = _wait_for_worker(busy, start + _PREPARE_FRACTION * remaining)
            if responder is None:  # the remaining time is for the jobs that are prepared
                for worker in busy:
                    self.stop_worker(worker)
                self.pending.clear()
                return
            outcome = responder.receive_outcome()
            if outcome.error is None:
                responder.prepared.append(outcome.job_index)
                continue
            # A CUDA error persists in its process.
            if "CUDA" in outcome.error or not responder.process.is_alive():
                self.stop_worker(responder)
            # The other workers may have used the memory.
            if "out of memory" in outcome.error and outcome.job_index not in self.retried:
                self.retried.add(outcome.job_index)
                self.pending.append(outcome.job_index)
            else:
                yield outcome

    def measure_jobs(self) -> Iterator[Outcome]:
        owners = {index: worker for worker in self.workers for index in worker.prepared}
        for index, worker in sorted(owners.items()):
            if worker not in self.workers:
                continue
            worker.prepared.remove(index)
            worker.send_request(index, None, self.job_timeout)
            if _wait_for_worker([worker], self.deadline) is None:
                return
            outcome = worker.receive_outcome()
            if outcome.error is not None:  # a failed capture can leave the process unusable
                self.stop_worker(worker)
            yield outcome

    def stop_worker(self, worker: _Worker) -> None:
        """Kills the process. The jobs that it has prepared become pending again."""
        worker.process.kill()
        worker.process.join()
        worker.connection.close()
        self.workers.remove(worker)
        self.pending.extendleft(reversed(worker.prepared))


def _wait_for_worker(workers: Sequence[_Worker], deadline: float) -> _Worker | None:
    """Returns a worker that has responded or whose job has timed out, or None at `deadline`."""
    earliest = min(workers, key=lambda worker: worker.deadline)
    timeout = max(min(earliest.deadline, deadline) - time.monotonic(), 0)
    ready = wait([worker.connection for worker in workers], timeout)
    overdue = earliest if earliest.deadline <= deadline else None
    return next((worker for worker in workers if worker.connection in ready), overdue)
