from unittest.mock import MagicMock

import pytest
import torch

import measure
from support import DEVICE, needs_gpu


@needs_gpu
def test_graph_timing_is_proportional_to_work():
    x = torch.randn(2**26, device=DEVICE)
    functions = {"once": x.sin, "twice": lambda: x.sin().sin()}
    seconds = measure.time_functions(functions, x.device)
    assert seconds["twice"] / seconds["once"] == pytest.approx(2, rel=0.25)


def test_graph_timing_excludes_flush_and_synchronization(monkeypatch):
    cuda = MagicMock()
    cuda.Event.return_value.elapsed_time.return_value = 2.0
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(measure, "get_capture_stream", cuda.get_stream)
    monkeypatch.setattr(measure, "_get_flush_buffer", lambda device: cuda.flush_buffer)
    seconds = measure.time_functions({"step": cuda.step}, torch.device("cuda"))
    monkeypatch.undo()
    assert seconds == {"step": 0.002}
    names = " ".join(name.rpartition(".")[2] for name, *_ in cuda.mock_calls)
    assert names.count("step") == 2 and "capture_begin step capture_end" in names
    assert "zero_ record replay record Event Event " * 2 + "zero_ record replay record" in names
