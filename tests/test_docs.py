"""Runs the examples and the code in the manual, and checks its links."""

import re
import runpy

import matplotlib.pyplot as plt
import pytest
import torch

import third_party_layers
from support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# An example with command-line arguments needs a data set, and has a test of its own.
EXAMPLES = [p for p in sorted(ROOT.glob("examples/*.py")) if "argparse" not in p.read_text("utf-8")]


def extract_code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.fixture
def isolated_script(tmp_path, monkeypatch):
    """Runs a script in a temporary directory, and restores the global state that it may change."""
    monkeypatch.chdir(tmp_path)
    dtype, thread_count = torch.get_default_dtype(), torch.get_num_threads()
    yield
    torch.set_default_dtype(dtype)
    torch.set_num_threads(thread_count)
    plt.close("all")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example(path, isolated_script, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(r"\d", capsys.readouterr().out)  # each prints its error, and asserts a bound


@pytest.mark.parametrize("page", list(filter(extract_code, PAGES)), ids=lambda path: path.name)
def test_code_in_the_manual(page, isolated_script, tmp_path):
    variables = {}
    if page.name == "switching.md":
        variables["model"] = third_party_layers.save_manual_checkpoints()
    script = tmp_path / "page.py"  # Triton reads a function's source from its file
    script.write_text(extract_code(page) + "finished = True\n", "utf-8")
    assert runpy.run_path(str(script), variables, "__main__")["finished"]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
