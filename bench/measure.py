"""Timers, peak memory and result files."""

import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

Key = TypeVar("Key")
Function = Callable[[], object]

RESULTS_DIRECTORY = Path(__file__).parent / "results"
_HOST_ROUND_COUNT = 7
_MIN_REPLAY_COUNT = 3
# Exceeds every L2 cache. Clearing it also takes longer than the host needs to enqueue a replay.
_FLUSH_BYTES = 256 * 2**20
_FLUSH_SECONDS = 1e-4  # approximate; only sets the number of replays
_INITIAL_FLUSH_COUNT = 6  # keeps the GPU busy while the host enqueues the first replays


def read_clock(device: torch.device) -> float:
    """Returns the time in seconds, after all queued work on `device` has finished."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def time_functions(
    functions: Mapping[Key, Function],
    device: torch.device,
    budget: float = 0.003,
    *,
    use_graph: bool = True,
) -> dict[Key, float]:
    """Returns the median seconds per call. The calls are interleaved, so drift affects all equally.

    Args:
        functions: callables without arguments. The caller must not keep an autograd graph of
            their leaf tensors alive: it would tie their gradients to a stream outside the capture.
        device: where the functions run.
        budget: the approximate seconds spent on each function. On a CPU, 0 makes a single call.
        use_graph: on a GPU, time replays of a CUDA graph with CUDA events, each after a flush of
            the L2 cache. Otherwise time consecutive calls with the host's clock.
    """
    if device.type == "cuda" and use_graph:
        seconds = _time_graphs(list(functions.values()), device, budget)
        torch.cuda.empty_cache()  # frees the memory pool of the graphs
    else:
        seconds = _time_on_host(list(functions.values()), device, budget)
    return dict(zip(functions, seconds, strict=True))


def _time_on_host(
    functions: Sequence[Function], device: torch.device, budget: float
) -> list[float]:
    def time_calls(function: Function, call_count: int) -> float:
        start = read_clock(device)
        for _ in range(call_count):
            function()
        return (read_clock(device) - start) / call_count

    warm_up_seconds = [time_calls(function, 1) for function in functions]
    if budget <= 0:
        return warm_up_seconds
    counts = [max(1, int(budget / _HOST_ROUND_COUNT / time_calls(f, 1))) for f in functions]
    rounds = [list(map(time_calls, functions, counts)) for _ in range(_HOST_ROUND_COUNT)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


@cache
def get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _get_flush_buffer(device: torch.device) -> torch.Tensor:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)


def _time_graphs(functions: Sequence[Function], device: torch.device, budget: float) -> list[float]:
    flush_buffer = _get_flush_buffer(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(get_capture_stream(device)):
        for function in functions:  # compilation and library initialisation cannot be captured
            function()
        torch.cuda.synchronize(device)
        # The graphs never run concurrently and their outputs are unused, so they share a pool.
        pool = torch.cuda.graph_pool_handle()
        graphs = [torch.cuda.CUDAGraph() for _ in functions]
        for graph, function in zip(graphs, functions, strict=True):
            # Not torch.cuda.graph, which frees the allocator's cache before every capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        estimates = _time_replays(graphs, [1] * len(graphs), flush_buffer)
        counts = [max(_MIN_REPLAY_COUNT, int(budget / (t + _FLUSH_SECONDS))) for t in estimates]
        return _time_replays(graphs, counts, flush_buffer)


def _time_replays(
    graphs: Sequence[torch.cuda.CUDAGraph], counts: Sequence[int], flush_buffer: torch.Tensor
) -> list[float]:
    """Enqueues all replays without synchronising, so no launch latency lies between two events."""
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
    stream = torch.cuda.current_stream()
    for _ in range(_INITIAL_FLUSH_COUNT):
        flush_buffer.zero_()
    for index in range(max(counts, default=0)):
        for graph, count, pairs in zip(graphs, counts, events, strict=True):
            if index < count:
                start = torch.cuda.Event(enable_timing=True)
                end = torch.cuda.Event(enable_timing=True)
                flush_buffer.zero_()
                start.record(stream)
                graph.replay()
                end.record(stream)
                pairs.append((start, end))
    torch.cuda.synchronize(flush_buffer.device)
    return [
        statistics.median(start.elapsed_time(end) for start, end in pairs) / 1000
        for pairs in events
    ]


def measure_peak_bytes(function: Function, device: torch.device) -> int:
    """Returns the peak of the memory that one call allocates."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    allocated_bytes = peak_bytes = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        allocated_bytes += event.nbytes()
        peak_bytes = max(peak_bytes, allocated_bytes)
    return peak_bytes


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else str(device)


def get_environment(device: torch.device) -> dict[str, str]:
    packages = ("torch", "triton", "inkan", "kan_kernels")
    versions = {d.name: d.version for d in distributions() if d.name in packages}
    return {"device": get_device_name(device), **dict(sorted(versions.items()))}


def save_rows(path: Path, rows: list[dict]) -> None:
    """Writes a JSON list atomically, with one row per line so that diffs are readable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(path.name + ".partial")
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    temporary_path.write_text(f"[\n{lines}\n]\n", encoding="utf-8")
    temporary_path.replace(path)


def load_rows(path: Path) -> list[dict]:
    return json.loads(path.read_text(encoding="utf-8"))
