"""torch.compile, CUDA graphs and torchrun, against the plain training loop."""

from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from vit_support import (
    SMALL_MODEL,
    read_metrics,
    stop_after_first_epoch,
    train_on_files,
    write_classes,
    write_dataset,
)

from support import needs_gpu, run_torchrun
from vit import train
from vit.data import load_data
from vit.graphs import WARM_UP_CALLS, CUDAGraphRunner
from vit.settings import Settings
from vit.trainer import Trainer
from vit.variants import build_model

# Inductor's C++ compilation would take minutes. The GPU test below runs Inductor.
TRAIN_WITHOUT_INDUCTOR = """
import functools, torch, vit.train
torch.compile = functools.partial(torch.compile, backend="eager")
vit.train.main()
"""


def test_a_compiled_run_resumes_without_compilation(tmp_path, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, root = [], write_dataset(tmp_path / "data")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    train_on_files(root, tmp_path / "expected", "--shift", "1")
    stop_after_first_epoch(train_on_files, root, tmp_path / "run", "--shift", "1", "--compile")
    train_on_files(root, tmp_path / "run", "--shift", "1")
    assert len(graphs) == 1 and "cross_entropy" in graphs[0].code
    for actual, expected in zip(
        read_metrics(tmp_path / "run"), read_metrics(tmp_path / "expected"), strict=True
    ):
        assert actual == pytest.approx(expected, rel=1e-4)


def test_two_compiled_processes_train_as_one_and_score_each_image_once(tmp_path):
    # 9 training images leave rank 1 with no image of the last batch; 7 test images split unevenly.
    write_classes(tmp_path / "data", range(8))
    arguments = ["--dataset", "folder", "--data", str(tmp_path / "data"), "--device", "cpu"]
    arguments += [*SMALL_MODEL, "--epochs", "2", "--validation", "7", "--batch-size", "4"]
    train.main([*arguments, "--out", str(tmp_path / "one")])
    stop_after_first_epoch(train.main, [*arguments, "--out", str(tmp_path / "two")])
    (tmp_path / "script.py").write_text(TRAIN_WITHOUT_INDUCTOR)
    run_torchrun(tmp_path / "script.py", *arguments, "--compile", "--out", tmp_path / "two")
    expected, actual = (read_metrics(tmp_path / name)[-1] for name in ("one", "two"))
    assert actual["test_images"] == 7 and actual == pytest.approx(expected, rel=1e-4)


def test_warm_up_and_capture_receive_the_same_tensors(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "cuda", MagicMock())
    runner = CUDAGraphRunner(lambda x: calls.append((x.data_ptr(), x.stride(), x.tolist())))
    rows = torch.arange(2.0 * (WARM_UP_CALLS + 1)).view(2, -1).T
    for row in rows:
        runner(row)
    assert calls == [(*calls[0][:2], row) for row in rows.tolist()]


@needs_gpu
@pytest.mark.parametrize("compile_model", [False, True])
@pytest.mark.parametrize(("variant", "form"), [("sine", "dimwise"), ("efficient", "edgewise")])
def test_cuda_graphs_replay_both_batch_sizes(variant, form, compile_model):
    settings = Settings(variant, form=form, dataset="digits", image_size=8, batch_size=32, shift=1)
    split = load_data(settings, Path("unused"), torch.device("cuda")).train.subset(torch.arange(70))
    torch.compiler.reset()
    losses = []
    for options in ({"cuda_graphs": False}, {"compile_model": compile_model}):
        trainer = Trainer(build_model(settings, 1, 10).cuda(), settings, split, **options)
        steps = (
            step for epoch in range(WARM_UP_CALLS + 2) for step in trainer.iterate_steps(epoch)
        )
        losses.append([trainer.get_loss_and_accuracy()[0] for _ in steps])
    assert len(trainer.run_step.graphs) == 2 and losses[1] == pytest.approx(losses[0], rel=1e-3)
