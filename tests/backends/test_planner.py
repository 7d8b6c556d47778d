"""Plans for GPUs that need not be present, and their launches on meta tensors."""

from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_kernels as kk
from kan_kernels.backends.constraints import use_constraints
from kan_kernels.backends.plan import Constraints, KernelConfig
from kan_kernels.backends.planner import select_plan
from support import FORMS, forms, make_inputs, make_layer

pytest.importorskip("triton")
import machine_code
from kan_kernels.kernels import device
from kan_kernels.utils.problem import DeviceProperties


def make_plan(layer, row_count, capability=90, **constraints):
    x = layer.weight.new_empty(row_count, layer.in_features).requires_grad_()
    operands = machine_code.get_operands(layer, x)
    plan = machine_code.plan_for_architecture(
        layer, operands, capability, Constraints(**constraints)
    )
    return plan, operands


def record_launches(layer, row_count, **constraints):
    plan, operands = make_plan(layer, row_count, **constraints)
    return machine_code.record_launches(plan, layer.basis.description, operands)


def make_meta_layer(form, in_features, out_features, basis="sine", dtype=torch.bfloat16):
    return FORMS[form](in_features, out_features, basis, device="meta", dtype=dtype)


def test_the_plan_is_cached_and_prints_what_runs(kernels):
    layer = make_layer("edgewise", "cubic", 20, 20)
    x = make_inputs(layer, 2, 5)[0]
    config = KernelConfig(32, 64, 2, 4, 1)
    with use_constraints(path="expanded", configs=(("expand_forward", config),)):
        plan = layer.explain(x)
        assert not kernels and layer.explain(x) is plan and plan.forward_config == config
        layer(x)
    assert kernels == ["expand_forward_kernel"]
    assert "10×20→20" in str(plan) and "expand_forward_kernel: block_rows=32" in str(plan)
    assert select_plan(plan.problem) is select_plan(plan.problem)


@pytest.mark.parametrize(
    ("shape", "capability", "paths"),
    [
        ((2048, 8, 8), 90, ["direct"]),
        ((262_144, 64, 64), 90, ["fused", "hybrid"]),
        ((12_608, 768, 3072), 90, ["expanded"]),
        ((262_144, 64, 64), 80, ["expanded"]),
        ((262_144, 64, 64), 120, ["expanded"]),
    ],
    ids=str,
)
def test_the_path_of_typical_shapes(shape, capability, paths):
    plan = make_plan(make_meta_layer("edgewise", *shape[1:]), shape[0], capability)[0]
    assert {plan.path, plan.backward_path} <= set(paths)


def test_a_large_grid_takes_the_lookup_path():
    layer = kk.KANLinear(16, 16, kk.BSpline(900))
    assert layer.explain(torch.zeros(4096, 16)).path == "lookup"
    assert kk.KANLinear(16, 16).explain(torch.zeros(4096, 16)).path == "chunked"


def test_constraints_that_cannot_be_met():
    layer = make_layer("dimwise", "sine")
    for path, message in [("fused", "dimwise form"), ("lookup", "BSpline"), ("fast", "got 'fast'")]:
        with pytest.raises(ValueError, match=message), use_constraints(path=path):
            layer(make_inputs(layer, 2)[0])


def test_older_gpus_take_the_pytorch_backend(monkeypatch):
    monkeypatch.setattr(device, "get_device_properties", lambda _: DeviceProperties(75, 40))
    reason = device.get_unsupported_reason(torch.device("cuda"), torch.float16)
    assert "8.0 or later, not 7.5" in reason


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    form=st.sampled_from(list(FORMS)),
    sizes=st.tuples(st.integers(0, 31), st.integers(0, 11), st.integers(0, 12)),
    offset=st.integers(0, 3),
    term_count=st.sampled_from([1, 8, 40, 200]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    capability=st.sampled_from(list(machine_code.ARCHITECTURES)),
)
def test_any_problem_has_a_plan_with_bounded_scratch(
    form, sizes, offset, term_count, dtype, capability
):
    row_count, in_features, out_features = (2**size + offset for size in sizes)
    layer = make_meta_layer(form, in_features, out_features, kk.Sine(term_count), dtype)
    plan = make_plan(layer, row_count, capability)[0]
    assert plan.backend == "triton" and plan.scratch_bytes <= 232e6
    if plan.backward_path in ("fused", "hybrid"):
        config = plan.backward_configs[0]
        assert out_features <= config.block_out * config.out_tiles <= 256


@pytest.mark.parametrize(
    ("form", "path"), [("edgewise", "fused"), ("edgewise", "direct"), ("dimwise", "direct")]
)
def test_huge_batches_fit_the_grid_with_bounded_partial_sums(form, path):
    for row_count in (2**31 - 1, 2**32):
        calls = record_launches(make_meta_layer(form, 16, 16), row_count, path=path)
        assert all(launch.grid[0] < 2**31 and launch.grid[1] <= 65_535 for launch, _ in calls)
        assert sum(partials.numel() for partials, _ in calls[-1][1][0]) <= 2**25


@forms
def test_the_paper_layer_takes_three_launches(form):
    calls = record_launches(make_meta_layer(form, 8, 8, dtype=torch.float32), 2048)
    names = [launch.name for launch, _ in calls]
    assert names == ["direct_forward_kernel", "direct_backward_kernel", "reduce_kernel"]


def get_specialization(value):
    if isinstance(value, tuple):
        return tuple(map(get_specialization, value))
    if isinstance(value, torch.Tensor):
        return value.dtype
    return (value == 1, value % 16 == 0) if type(value) is int else value


@forms
@pytest.mark.parametrize(("in_features", "out_features"), [(8, 8), (784, 64), (192, 768)])
def test_batch_sizes_cause_few_compilations(form, in_features, out_features):
    layer, variants = make_meta_layer(form, in_features, out_features), defaultdict(set)
    for row_count in [*range(1, 20), *range(20, 301, 7)]:
        for launch, arguments in record_launches(layer, row_count):
            options = getattr(launch.kernel, "kwargs", None) or vars(launch.kernel)
            keywords = [
                value
                if name.isupper() or name.startswith(("num_", "maxnreg"))
                else get_specialization(value)
                for name, value in launch.keywords.items()
                if name not in (options.get("do_not_specialize") or ())
            ]
            # The reduction is a different kernel for each number of jobs, and for each pass.
            job_count = len(launch.keywords.get("sizes", ()))
            variants[launch.name, job_count].add((get_specialization(arguments), *keywords))
    assert 1 <= max(map(len, variants.values())) <= 5
