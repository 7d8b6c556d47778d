"""Checks that need Triton's compiler, and so a process in which it does not interpret.

test_machine_code.py runs this file under pytest. CI also runs it on the oldest supported Triton.
"""

import re
import runpy

import pytest
import torch
import triton
import triton.language as tl

import host_time
import kan_kernels as kk
import kernel_report
import machine_code
from cases import Case
from kan_kernels.backends.constraints import use_constraints
from kan_kernels.backends.plan import PATH_KERNELS, TRITON_PATHS, Constraints
from kan_kernels.kernels.launch import Launch
from kan_kernels.kernels.matmul import create_layout_reference, match_layout, wait_for_matmuls
from kernel_report import Job


def assert_no_violations(job):
    rows = kernel_report.report(job)
    assert (
        rows
        and [(row["kernel"], text) for row in rows for text in kernel_report.find_violations(row)]
        == []
    )
    return rows


def list_tuned_jobs():
    """One job for each distinct sm_90 configuration that can have a `wgmma`."""
    seen = set()
    for entry in kernel_report.tables.load_table("sm_90"):
        job, indices = Job(Case(entry.form, entry.family, entry.precision, entry.shape), 90), []
        for index, (launch, _) in enumerate(job.record_launches()):
            has_wgmma = launch.name.startswith(("fused", "direct")) and launch.config.num_warps >= 4
            key = (launch.name, launch.config and launch.config[:7], entry.form, entry.precision)
            if has_wgmma and key not in seen:
                seen.add(key)
                indices.append(index)
        if indices:
            yield job._replace(indices=tuple(indices))


def test_no_sm_90_configuration_has_a_hazard():
    rows = [row for job in list_tuned_jobs() for row in kernel_report.report(job)]
    assert {row["kernel"] for row in rows} >= {f"{name}_kernel" for name in PATH_KERNELS["fused"]}
    assert [row for row in rows if row["hazards"] or row["shared_bytes"] > 227 * 1024] == []


@triton.jit
def racing_kernel(x_ptr, w_ptr, y_ptr, term_count, WAIT: tl.constexpr):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    x, y = tl.load(x_ptr + offsets), tl.zeros((64, 64), tl.float32)
    x = match_layout(create_layout_reference(64, 64, "bfloat16"), x)
    for m in range(term_count):
        y = tl.dot(tl.exp2(x * m).to(tl.bfloat16), tl.load(w_ptr + m * 4096 + offsets), y)
        if WAIT:
            y = wait_for_matmuls(y)
    tl.store(y_ptr + offsets, y)


def test_a_planted_hazard_is_found_and_the_wait_removes_it():
    meta, counts = torch.device("meta"), []
    x, w = torch.empty(4096, device=meta), torch.empty(4096, device=meta, dtype=torch.bfloat16)
    for wait in (False, True):
        launch = Launch(racing_kernel, meta, (1,), term_count=9, WAIT=wait)
        code = machine_code.disassemble(machine_code.compile_launch((launch, (x, w, x)), 90))
        counts.append(len(code.find_hazards()))
    assert counts[0] > 0 and counts[1] == 0


@pytest.mark.parametrize(
    ("capability", "case"),
    [
        (80, Case("edgewise", "bspline", "bfloat16", (2048, 8, 8))),
        (86, Case("dimwise", "sine", "float32", (9000, 768, 192))),
        (89, Case("edgewise", "chebyshev", "float16", (9000, 100, 10))),
        (100, Case("edgewise", "rbf", "float32", (9000, 768, 768))),
        (120, Case("edgewise", "fourier", "tf32", (9000, 768, 768))),
    ],
    ids=str,
)
def test_other_architectures_fit_their_limits(capability, case):
    assert_no_violations(Job(case, capability))


def test_the_fused_path_compiles_on_sm_100():
    rows = kernel_report.report(
        Job(Case("edgewise", "sine", "bfloat16", (9000, 64, 64)), 100, path="fused")
    )
    assert all(row["tensor_memory_columns"] <= 512 for row in rows)
    assert sum(row["tensor_cores"] for row in rows) == 3


@pytest.mark.parametrize("basis", ["legendre", "bernstein", "wavelet", "linear", "quintic"])
def test_other_bases_have_no_hazard(basis):
    job = Job(Case("edgewise", basis, "bfloat16", (262_144, 64, 64)), 90, "autocast", "fused")
    rows = [
        row for job in kernel_report.remove_duplicates([job]) for row in kernel_report.report(job)
    ]
    assert len(rows) == 3 and not any(
        row["hazards"] or row["shared_bytes"] > 227 * 1024 for row in rows
    )


@pytest.mark.parametrize(
    ("form", "path"), [("dimwise", "direct"), *(("edgewise", path) for path in TRITON_PATHS)]
)
def test_sizes_of_one_and_absent_operands_compile_with_64_bit_rows(form, path):
    """Triton turns these into constants, which the interpreter does not."""
    layer_class = kk.KANLinear if form == "edgewise" else kk.DimwiseKANLinear
    layer = layer_class(1, 1, kk.Sine(1, shared=("phase",)), base=False, bias=False, device="meta")
    layer.basis.frequency.requires_grad_(False)
    operands = machine_code.get_operands(layer, torch.empty(3, 1, device="meta"))._replace(
        mask=None
    )
    plan = machine_code.plan_for_architecture(layer, operands, 90, Constraints(path=path))
    for call in machine_code.record_launches(plan, layer.basis.description, operands):
        code = machine_code.compile_launch(call, 90).asm["ttir"]
        assert call[0].config is None or re.search(r"tt.addptr .* : !tt.ptr<\w+>, i64", code)


def test_an_edited_basis_does_not_reuse_the_compiled_kernel(tmp_path):
    source = "import triton\n@triton.jit\ndef value(x, c):\n    return x * {}\n"
    binaries = []
    for factor in (2, 30):
        (tmp_path / f"{factor}.py").write_text(source.format(factor))
        value = runpy.run_path(tmp_path / f"{factor}.py", run_name="user_basis")["value"]

        class Edited(kk.Sine):
            def kernel_terms(self, value=value):
                return kk.KernelTerms(value, value)

        layer = kk.KANLinear(4, 4, Edited(), device="meta").requires_grad_(False)
        operands = machine_code.get_operands(layer, torch.empty(9, 4, device="meta"))
        plan = machine_code.plan_for_architecture(layer, operands, 90, Constraints(path="expanded"))
        call = machine_code.record_launches(plan, layer.basis.description, operands)[0]
        binaries.append(machine_code.compile_launch(call, 90).asm["cubin"])
    assert binaries[0] != binaries[1]


@pytest.mark.parametrize("path", ["direct", "expanded"])
def test_a_cached_launch_passes_what_triton_passes(path):
    """The first call goes through Triton's launcher, and the second bypasses it."""
    launches = []

    def describe(value):
        if isinstance(value, tuple):
            return tuple(map(describe, value))
        return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value

    def record(*arguments):
        launches.append(describe(arguments[:6] + arguments[9:]))  # without the profiler's hooks

    layer, storage = kk.KANLinear(16, 8, "sine"), torch.zeros(161)
    with host_time.use_stub_driver(record), use_constraints(path=path):
        results = []
        for x in (storage[:160], storage[:160], storage[1:], storage[1:]):
            layer(x.view(10, 16)).sum().backward()
            results.append(launches.copy())
            launches.clear()
    assert len(results[0]) >= 2 and results[0] == results[1] and results[2] == results[3]
    functions = [result[0][4] for result in results]
    assert functions[0] is not functions[2]  # an unaligned input has a kernel of its own
