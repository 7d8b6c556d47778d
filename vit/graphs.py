"""Replays a function of tensors from CUDA graphs."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_CALLS = 3


class CUDAGraphRunner:
    """Captures `function` once for each set of input shapes. Every call runs it exactly once."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.call_counts: Counter[tuple] = Counter()
        self.static_inputs: dict[tuple, list[Tensor]] = {}
        self.graphs: dict[tuple, torch.cuda.CUDAGraph] = {}

    def __call__(self, *tensors: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in tensors)
        # Warm-up uses the static inputs too: on inputs with other strides or another alignment,
        # torch.compile and Triton would compile again during the capture.
        if shapes not in self.static_inputs:
            self.static_inputs[shapes] = [torch.empty_like(tensor) for tensor in tensors]
        static_inputs = self.static_inputs[shapes]
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor)
        self.call_counts[shapes] += 1
        if self.call_counts[shapes] <= WARM_UP_CALLS:
            # Compilation and lazy allocation cannot be captured, and need a side stream.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.function(*static_inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if shapes not in self.graphs:
            graph = torch.cuda.CUDAGraph()
            # Thread-local, so that a data loader's threads may continue to use CUDA.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.function(*static_inputs)
            self.graphs[shapes] = graph
        self.graphs[shapes].replay()
